"""Any model of `keras.applications` as a backbone."""

import inspect
import math
from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.backbones.base import Backbone, normalise_input
from tf_equivariant.core.errors import choose

APPLICATIONS = {
    name: make
    for name, make in inspect.getmembers(keras.applications, inspect.isfunction)
    if "include_top" in inspect.signature(make).parameters
}
_STRIDES = {"block1": 4, "block2": 8, "block3": 16, "block4": 32}
# In pixels. These models need larger images, since their first layers have no padding.
_MIN_SIDES = {"InceptionV3": 75, "InceptionResNetV2": 75, "Xception": 71}
_PROBE_SIDE = 1_024  # pixels; large enough that a map's stride can be read from its size


@keras.saving.register_keras_serializable("tf_equivariant")
class Application(Backbone):
    """A `keras.applications` model, with random weights and its own preprocessing.

    `block1` to `block4` are its last feature maps at strides of 4, 8, 16 and 32.

    Args:
        application: A name in `keras.applications`, such as "ResNet50".
        sync_batch_norm: Whether statistics cover the global batch, not each replica's share.
        channels: The images' channels. Grey is repeated as RGB; other counts get their own stem.

    Example:
        >>> import keras
        >>> from tf_equivariant.backbones import Application
        >>> Application("MobileNet")(keras.Input((64, 64, 3)))["block4"].shape
        (None, 2, 2, 1024)
    """

    def __init__(
        self, application: str, sync_batch_norm: bool = False, channels: int = 3, **kwargs: Any
    ) -> None:
        super().__init__(sync_batch_norm, **kwargs)
        self.application = application
        self.least_side = _MIN_SIDES.get(application, 32)
        make = choose(APPLICATIONS, application, "application")
        self._preprocess = inspect.getmodule(make).preprocess_input  # type: ignore[union-attr]
        self.channels, options = 3 if channels == 1 else channels, {}
        if self.channels != 3:
            # Their own preprocessing holds the means of three colours.
            self._preprocess = normalise_input
            if "include_preprocessing" in inspect.signature(make).parameters:
                options["include_preprocessing"] = False

        # These models take no dtype argument.
        previous_policy = keras.config.dtype_policy()
        keras.config.set_dtype_policy(self.dtype_policy)
        try:
            whole = make(
                include_top=False, weights=None, input_shape=(None, None, self.channels), **options
            )
        finally:
            keras.config.set_dtype_policy(previous_policy)
        for layer in whole.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                # Their momenta, of up to 0.999, would leave a short run's statistics stale.
                layer.momentum, layer.synchronized = 0.9, sync_batch_norm
            if isinstance(layer, keras.layers.Dropout):
                # Its random masks would repeat on every replica, and start again on resuming.
                layer.rate = 0.0
        self.network = keras.Model(whole.input, _last_map_at_each_stride(whole))
        self.built = True

    def call(self, images: tf.Tensor, training: bool = False) -> dict[str, tf.Tensor]:
        images = tf.cast(images, tf.float32)
        colour = tf.tile(images, [1, 1, 1, 3]) if images.shape[-1] == 1 else images
        maps = self.network(self._preprocess(colour), training=training)
        return dict(zip(_STRIDES, maps, strict=True))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "application": self.application, "channels": self.channels}


def _last_map_at_each_stride(model: keras.Model) -> list[keras.KerasTensor]:
    borders = keras.layers.ZeroPadding2D | keras.layers.Cropping2D
    maps = [each.output for each in model.layers[1:] if not isinstance(each, borders)]
    maps = [each for each in maps if len(each.shape) == 4]
    sized = keras.Model(model.input, maps)(
        keras.Input((_PROBE_SIDE, _PROBE_SIDE, model.input.shape[3]))
    )
    strides = (2 ** round(math.log2(_PROBE_SIDE / each.shape[1])) for each in sized)
    last = dict(zip(strides, maps, strict=True))
    return [last[stride] for stride in _STRIDES.values()]
