"""Backbones, which map images to named feature maps.

`make_backbone` gives a new one to train, and `load_pretrained` a frozen DINOv2 or ResNet.
"""

from typing import Any

from tf_equivariant.backbones.application import APPLICATIONS, Application
from tf_equivariant.backbones.base import Backbone, ConvolutionalBackbone
from tf_equivariant.backbones.convolutional import (
    NIN,
    AlexNet,
    QuickConvNet,
    SlimConvNet,
    SmallConvNet,
    TinyConvNet,
    WideConvNet,
)
from tf_equivariant.backbones.pretrained import load_pretrained
from tf_equivariant.core.errors import UserError, choose

BACKBONES: dict[str, type[Backbone]] = {
    "quick": QuickConvNet,
    "wide": WideConvNet,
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
    """Makes a subclass of `Backbone` a choice of `--backbone`.

    Example:
        >>> from tf_equivariant.backbones import SmallConvNet, register_backbone
        >>> register_backbone("small", SmallConvNet)  # registering it again changes nothing
    """
    if name in APPLICATIONS or BACKBONES.setdefault(name, kind) is not kind:
        raise ValueError(f"there is a backbone called {name!r} already; choose another name")


def make_backbone(
    kind: str, last_block: str | None = None, *, channels: int = 3, **kwargs: Any
) -> Backbone:
    """Returns a new backbone, by any name that `--backbone` takes.

    Args:
        kind: A key of `BACKBONES`, or a name in `keras.applications`.
        last_block: The block at which to truncate a `ConvolutionalBackbone`.
        channels: The images' channels, which an `Application` must know in advance.
        **kwargs: Further arguments of `Backbone`.

    Example:
        >>> import numpy as np
        >>> from tf_equivariant.backbones import make_backbone
        >>> list(make_backbone("tiny", last_block="block2")(np.zeros((1, 32, 32, 3))))
        ['block1', 'block2']
    """
    choose({**BACKBONES, **APPLICATIONS}, kind, "backbone")
    if kind in BACKBONES and issubclass(BACKBONES[kind], ConvolutionalBackbone):
        return BACKBONES[kind](last_block=last_block, **kwargs)
    if last_block:
        raise UserError(f"{kind} cannot be truncated at a block; give --last-block none")
    if kind in BACKBONES:
        return BACKBONES[kind](**kwargs)
    return Application(kind, channels=channels, **kwargs)
