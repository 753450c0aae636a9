"""The classifiers that the AET papers train on a frozen layer."""

import math

import keras

from tf_equivariant.backbones import BACKBONES, NIN, ConvolutionalBackbone
from tf_equivariant.errors import UserError

_POOLED_VALUES = 9_216
_HIDDEN_WIDTH = 200
_HIDDEN_LAYERS = {"linear": 0, "1-fc": 0, "2-fc": 1, "3-fc": 2}


def pooled_side(shape: tuple[int, ...]) -> int:
    """Returns the grid that leaves about 9,000 values of a map (h, w, c)."""
    return max(min(round(math.sqrt(_POOLED_VALUES / shape[2])), *shape[:2]), 1)


def make_head(
    head: str, layer: str, shape: tuple[int, ...], classes: int, backbone: str | None, policy: str
) -> keras.Sequential:
    """Returns a new network from a layer's activations [N, *shape] to float32 logits [N, classes].

    Args:
        head: "linear" or "1-fc", "2-fc", "3-fc"; "conv", which is NIN's third block; or "rest",
            which is the backbone's own later blocks.
        layer: The frozen layer's name.
        shape: Of one image's activations.
        classes: How many.
        backbone: The frozen model's, if it has one.
        policy: The Keras dtype policy.
    """
    if head in _HIDDEN_LAYERS:
        body = _perceptron(_HIDDEN_LAYERS[head], policy)
    elif len(shape) != 3:
        raise UserError(f"{layer} is not a convolutional layer; give --protocol linear")
    else:
        blocks = [NIN(dtype=policy).blocks["block3"]] if head == "conv" else []
        blocks = blocks or _blocks_after(layer, backbone, policy)
        body = [each for block in blocks for each in block]
        body.append(keras.layers.GlobalAveragePooling2D(dtype=policy))
    return keras.Sequential(
        [keras.Input(shape), *body, keras.layers.Dense(classes, dtype="float32")]
    )


def _perceptron(hidden_layers: int, policy: str) -> list[keras.Layer]:
    layers = [keras.layers.Flatten(dtype=policy)]
    norm = {"momentum": 0.9, "epsilon": 1e-5, "dtype": policy}
    for _ in range(hidden_layers):
        layers += [
            keras.layers.Dense(_HIDDEN_WIDTH, use_bias=False, dtype=policy),
            keras.layers.BatchNormalization(**norm),
            keras.layers.ReLU(dtype=policy),
        ]
    if not hidden_layers:
        layers.append(keras.layers.BatchNormalization(center=False, scale=False, **norm))
    return layers


def _blocks_after(layer: str, backbone: str | None, policy: str) -> list[list[keras.Layer]]:
    chains = {k: v for k, v in BACKBONES.items() if issubclass(v, ConvolutionalBackbone)}
    if backbone not in chains:
        raise UserError(
            f"--protocol nonlinear rebuilds the rest of {', '.join(chains)}, not of "
            f"{backbone}; give --protocol classifiers"
        )
    blocks = chains[backbone](dtype=policy).blocks
    return list(blocks.values())[list(blocks).index(layer) + 1 :]
