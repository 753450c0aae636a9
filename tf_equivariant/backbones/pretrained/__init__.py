"""Frozen pretrained encoders, read from checkpoints of Hugging Face's `transformers`."""

import logging
import pkgutil

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from tf_equivariant.backbones.pretrained.encoder import Pretrained
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.hub import ARCHITECTURES, CONFIG, PREPROCESSING, fetch, weight_files
from tf_equivariant.core.paths import PathLike
from tf_equivariant.core.storage import read_json

logger = logging.getLogger(__name__)


def load_pretrained(name: PathLike, size: tuple[int, int] | None = None) -> Pretrained:
    """Returns a frozen backbone, whose last output is "features" [N, D].

    Args:
        name: A DINOv2 or a ResNet on the Hugging Face hub, such as "facebook/dinov2-small", with
            an optional "@REVISION"; or a folder that holds its `config.json` and safetensors.
        size: The (height, width) that images are stretched to; by default the encoder's own.

    Example:
        >>> import numpy as np
        >>> from tf_equivariant.backbones import load_pretrained
        >>> encoder = load_pretrained("facebook/dinov2-small")  # doctest: +SKIP
        >>> encoder(np.zeros((1, 224, 224, 3)))["features"].shape  # doctest: +SKIP
        TensorShape([1, 384])
    """
    folder, revision = fetch(name)
    config, preprocessing = read_json(folder / CONFIG), {}
    stored: dict[str, np.ndarray] = {}
    if (folder / PREPROCESSING).exists():
        preprocessing = read_json(folder / PREPROCESSING)
    else:
        logger.warning("%s has no %s, so it gets ImageNet's normalisation", name, PREPROCESSING)
    kind = config["model_type"]
    for file in weight_files(folder):
        try:
            # A model that was saved with a classifier prefixes every name with its architecture.
            stored |= {k.removeprefix(f"{kind}."): v for k, v in load_file(file).items()}
        except SafetensorError as error:
            raise UserError(f"{file} is damaged ({error}); delete it and fetch it again") from error
    architecture = pkgutil.resolve_name(ARCHITECTURES[kind])
    try:
        return architecture(config, preprocessing, stored, size, revision, name=kind)
    except KeyError as error:
        raise UserError(f"{name} lacks {error}, so it is not a complete {kind}") from error
