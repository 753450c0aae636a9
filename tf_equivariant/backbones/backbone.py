"""What every backbone states."""

from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.errors import UserError


class Backbone(keras.Model):
    """Takes images [N, H, W, C] in 0–255, and returns each block's map [N, h, w, c] by name.

    Its `call` takes `images` and `training`. `least_side` is the smallest image that it can take.

    Args:
        sync_batch_norm: Whether statistics cover the global batch, not each replica's share.
    """

    least_side = 1

    def __init__(self, sync_batch_norm: bool = False, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.sync_batch_norm = sync_batch_norm

    def check_size(self, height: int, width: int) -> None:
        if min(height, width) < self.least_side:
            raise UserError(
                f"this backbone needs views of at least {self.least_side} px, not "
                f"{width}×{height}; give a larger --image-size"
            )

    def adapt(self, images: tf.Tensor) -> None:
        """Fits to a sample of training views whatever must be set before the first step."""

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "sync_batch_norm": self.sync_batch_norm}
