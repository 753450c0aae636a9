"""Encoders: images in, named feature maps out."""

from typing import Any

from tf_equivariant.backbones.alexnet import AlexNet
from tf_equivariant.backbones.application import APPLICATIONS, Application
from tf_equivariant.backbones.backbone import Backbone
from tf_equivariant.backbones.convolutional import ConvolutionalBackbone
from tf_equivariant.backbones.nin import NIN
from tf_equivariant.backbones.quick import QuickConvNet
from tf_equivariant.backbones.slim import SlimConvNet
from tf_equivariant.backbones.small import SmallConvNet
from tf_equivariant.backbones.tiny import TinyConvNet
from tf_equivariant.errors import UserError, choose

BACKBONES: dict[str, type[ConvolutionalBackbone]] = {
    "quick": QuickConvNet,
    "small": SmallConvNet,
    "slim": SlimConvNet,
    "tiny": TinyConvNet,
    "nin": NIN,
    "alexnet": AlexNet,
}

__all__ = ["NIN", "AlexNet", "Application", "SlimConvNet", "SmallConvNet"]


def make_backbone(kind: str, last_block: str | None = None, **kwargs: Any) -> Backbone:
    """Returns one of `BACKBONES`, or a model of `keras.applications`, by name."""
    choose({**BACKBONES, **APPLICATIONS}, kind, "backbone")
    if kind in BACKBONES:
        return BACKBONES[kind](last_block=last_block, **kwargs)
    if last_block:
        raise UserError(f"{kind} cannot be cut short; give --last-block none")
    return Application(kind, **kwargs)
