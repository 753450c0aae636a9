"""Frozen encoders that others have trained, in the format of Hugging Face's `transformers`."""

import pkgutil

from safetensors import SafetensorError
from safetensors.numpy import load_file

from tf_equivariant.backbones.pretrained.encoder import Pretrained
from tf_equivariant.errors import UserError
from tf_equivariant.hub import ARCHITECTURES, CONFIG, PREPROCESSING, WEIGHTS, fetch
from tf_equivariant.paths import PathLike
from tf_equivariant.storage import read_json


def load_pretrained(name: PathLike, size: tuple[int, int] | None = None) -> Pretrained:
    """Returns a frozen backbone, whose last output is "features" [N, D].

    Args:
        name: A DINOv2 or a ResNet on the Hugging Face hub, such as "facebook/dinov2-small"; or a
            folder that holds its `config.json` and `model.safetensors`.
        size: The (height, width) that images are stretched to; by default the encoder's own.
    """
    folder = fetch(name)
    config = read_json(folder / CONFIG)
    preprocessing = read_json(folder / PREPROCESSING) if (folder / PREPROCESSING).exists() else {}
    kind = config["model_type"]
    try:
        # A model that was saved with a classifier has its architecture's name before every weight.
        stored = {k.removeprefix(f"{kind}."): v for k, v in load_file(folder / WEIGHTS).items()}
        return pkgutil.resolve_name(ARCHITECTURES[kind])(
            config, preprocessing, stored, size, name=kind
        )
    except SafetensorError as error:
        raise UserError(f"{folder / WEIGHTS} is damaged ({error})") from error
    except KeyError as error:
        raise UserError(f"{name} is not a whole {kind}: it lacks {error}") from error
