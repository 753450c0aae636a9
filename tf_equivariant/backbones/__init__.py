"""Encoders: images in, named feature maps out."""

from tf_equivariant.backbones.convolutional import ConvolutionalBackbone
from tf_equivariant.backbones.nin import NIN
from tf_equivariant.backbones.small import SmallConvNet

BACKBONES: dict[str, type[ConvolutionalBackbone]] = {"small": SmallConvNet, "nin": NIN}

__all__ = ["NIN", "SmallConvNet"]
