"""Encoders: images in, named feature maps out."""

from typing import Any

from tf_equivariant.backbones.application import APPLICATIONS, Application
from tf_equivariant.backbones.base import Backbone, ConvolutionalBackbone
from tf_equivariant.backbones.compact import QuickConvNet, SlimConvNet, SmallConvNet, TinyConvNet
from tf_equivariant.backbones.papers import NIN, AlexNet
from tf_equivariant.backbones.pretrained import load_pretrained
from tf_equivariant.core.errors import UserError, choose

BACKBONES: dict[str, type[Backbone]] = {
    "quick": QuickConvNet,
    "small": SmallConvNet,
    "slim": SlimConvNet,
    "tiny": TinyConvNet,
    "nin": NIN,
    "alexnet": AlexNet,
}

__all__ = [
    "NIN",
    "AlexNet",
    "Application",
    "Backbone",
    "ConvolutionalBackbone",
    "SlimConvNet",
    "SmallConvNet",
    "load_pretrained",
    "make_backbone",
    "register_backbone",
]


def register_backbone(name: str, kind: type[Backbone]) -> None:
    """Makes a backbone of your own a choice of `--backbone`."""
    if name in APPLICATIONS or BACKBONES.setdefault(name, kind) is not kind:
        raise ValueError(f"there is a backbone called {name!r} already")


def make_backbone(
    kind: str, last_block: str | None = None, *, channels: int = 3, **kwargs: Any
) -> Backbone:
    """Returns a new backbone, by any name that `--backbone` takes.

    `channels` is the images', for one that is built before it sees any. `kwargs` are `Backbone`'s.
    """
    choose({**BACKBONES, **APPLICATIONS}, kind, "backbone")
    if kind in BACKBONES and issubclass(BACKBONES[kind], ConvolutionalBackbone):
        return BACKBONES[kind](last_block=last_block, **kwargs)
    if last_block:
        raise UserError(f"{kind} cannot be cut short; give --last-block none")
    return (
        BACKBONES[kind](**kwargs)
        if kind in BACKBONES
        else Application(kind, channels=channels, **kwargs)
    )
