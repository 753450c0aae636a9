"""Finds a pretrained model's files: in a folder, in Hugging Face's cache, or on its hub."""

import logging
import os
from collections.abc import Collection
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from tf_equivariant.errors import UserError
from tf_equivariant.paths import PathLike
from tf_equivariant.storage import read_json

logger = logging.getLogger(__name__)

CONFIG, PREPROCESSING, WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
# By `model_type`. They are named and not imported, so that a refusal need not wait for TensorFlow.
ARCHITECTURES = {
    "dinov2": "tf_equivariant.backbones.pretrained.dinov2:DINOv2",
    "resnet": "tf_equivariant.backbones.pretrained.resnet:ResNet",
}
_SECONDS = 5
_OFFLINE = "--pretrained none needs no download, and --pretrained FOLDER takes a copy"


def fetch(name: PathLike) -> Path:
    """Returns the folder of a model of one of the `ARCHITECTURES`.

    Once it is in the cache, the network is not asked again, so the features never change.
    """
    name = os.fspath(name)
    try:
        if Path(name).is_dir():
            folder = Path(name)
        elif isinstance(cached := hub.try_to_load_from_cache(name, WEIGHTS), str):
            folder = Path(cached).parent
        else:
            folder = _download(name)
    except HFValidationError as error:
        raise UserError(f"--pretrained {name}: there is no such folder") from error
    _check(name, {path.name for path in folder.iterdir()})
    _check_kind(name, folder / CONFIG)
    return folder


def _download(name: str) -> Path:
    try:
        about = hub.model_info(name, timeout=_SECONDS)
        files = {each.rfilename for each in about.siblings or ()}
        _check(name, files)
        _check_kind(name, Path(hub.hf_hub_download(name, CONFIG)))
        size = hub.get_hf_file_metadata(hub.hf_hub_url(name, WEIGHTS), timeout=_SECONDS).size
        licence = about.card_data and about.card_data.license
        logger.info(
            "Downloading %s (%.0f MB, %s) from Hugging Face to %s. This happens once.",
            *(name, (size or 0) / 1e6, f"licence {licence or 'not stated'}"),
            hub.constants.HF_HUB_CACHE,
        )
        if PREPROCESSING in files:
            hub.hf_hub_download(name, PREPROCESSING)
        # Last, so that a cache that has the weights has everything.
        return Path(hub.hf_hub_download(name, WEIGHTS)).parent
    except (UserError, HFValidationError):
        raise
    except HfHubHTTPError as error:
        status = error.response.status_code
        cause = "has no such public model" if 401 <= status <= 404 else f"answers with {status}"
        raise UserError(f"{name} is no folder, and Hugging Face {cause}; {_OFFLINE}") from error
    except Exception as error:  # The client passes on whatever its transport raises.
        if isinstance(error, OSError) and error.filename:
            raise
        raise UserError(
            f"{name} must be downloaded, and Hugging Face cannot be reached; {_OFFLINE}"
        ) from error


def _check(name: str, files: Collection[str]) -> None:
    if CONFIG not in files:
        raise UserError(f"--pretrained {name} has no {CONFIG}")
    if WEIGHTS not in files:
        raise UserError(
            f"--pretrained {name} has no {WEIGHTS}; pickled weights can run code, and are not read"
        )


def _check_kind(name: str, config: Path) -> None:
    if (kind := str(read_json(config).get("model_type", "not stated"))) not in ARCHITECTURES:
        raise UserError(
            f"--pretrained takes a {' or a '.join(ARCHITECTURES)} in the format of transformers, "
            f"such as facebook/dinov2-small or microsoft/resnet-50; the type of {name} is {kind}"
        )
