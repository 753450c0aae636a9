"""Finds a pretrained model's files: in a folder, in Hugging Face's cache, or on its hub."""

import logging
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike
from tf_equivariant.core.storage import read_json

logger = logging.getLogger(__name__)

CONFIG = "config.json"
PREPROCESSING = "preprocessor_config.json"
WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
# By `model_type`. They are named and not imported, so that a refusal need not wait for TensorFlow.
ARCHITECTURES = {
    "dinov2": "tf_equivariant.backbones.pretrained.dinov2:DINOv2",
    "resnet": "tf_equivariant.backbones.pretrained.resnet:ResNet",
}
# The wait for the hub's metadata. It is short, so that an offline machine is told so promptly.
_TIMEOUT_SECONDS = 5
_OFFLINE_ADVICE = "--pretrained none needs no download, and --pretrained FOLDER takes a copy"


class ModelFiles(NamedTuple):
    folder: Path
    revision: str | None  # The hub's commit hash, or None for a folder of the user's.


def fetch(name: PathLike) -> ModelFiles:
    """Returns the files of a model, given a folder, a name on the hub, or `NAME@REVISION`.

    A model that is wholly in the cache is not checked for updates, so its features never change.
    """
    name = os.fspath(name)
    if Path(name).is_dir():
        files = ModelFiles(Path(name), None)
    else:
        repository, _, revision = name.partition("@")
        try:
            folder = _from_cache_or_hub(repository, revision or "main")
        except HFValidationError as error:
            raise UserError(
                f"--pretrained {name}: there is no such folder; give a model's folder, "
                "or a Hugging Face name such as facebook/dinov2-small"
            ) from error
        files = ModelFiles(folder, folder.name)
    _check_listing(name, {path.name for path in files.folder.iterdir()})
    _check_architecture(name, files.folder / CONFIG)
    if missing := [path.name for path in weight_files(files.folder) if not path.exists()]:
        raise UserError(
            f"--pretrained {name} lacks {missing[0]}, which {SHARD_INDEX} lists; copy it there"
        )
    return files


def weight_files(folder: Path) -> list[Path]:
    """Returns a model's one safetensors file, or the shards that its index lists."""
    if (folder / WEIGHTS).exists() or not (folder / SHARD_INDEX).exists():
        return [folder / WEIGHTS]
    shards = read_json(folder / SHARD_INDEX).get("weight_map", {}).values()
    return [folder / name for name in sorted({Path(shard).name for shard in shards})]


def _from_cache_or_hub(repository: str, revision: str) -> Path:
    config = hub.try_to_load_from_cache(repository, CONFIG, revision=revision)
    if not isinstance(config, str):
        return _download(repository, revision)
    # Other programs share the cache, and may have fetched only some of the files.
    folder = Path(config).parent
    # This is None if the hub was never asked, and a marker if it answered that there is none.
    preprocessing = hub.try_to_load_from_cache(repository, PREPROCESSING, revision=folder.name)
    if preprocessing is not None and all(path.exists() for path in weight_files(folder)):
        return folder
    return _download(repository, folder.name)


def _download(repository: str, revision: str) -> Path:
    try:
        return _download_files(repository, revision)
    except (UserError, HFValidationError):
        raise
    except GatedRepoError as error:
        raise UserError(
            f"{repository} is gated; accept its terms on its Hugging Face page, and then log in "
            "with `hf auth login`"
        ) from error
    except RevisionNotFoundError as error:
        raise UserError(
            f"{repository} has no revision {revision} on Hugging Face; check what follows the @"
        ) from error
    except HfHubHTTPError as error:
        status = error.response.status_code
        cause = "has no such public model" if 401 <= status <= 404 else f"answers with {status}"
        raise UserError(
            f"{repository} is not a folder, and Hugging Face {cause}; {_OFFLINE_ADVICE}"
        ) from error
    except Exception as error:  # The client passes on whatever its transport raises.
        if isinstance(error, OSError) and error.filename:
            raise
        raise UserError(
            f"files of {repository} must be downloaded, and Hugging Face cannot be reached; "
            f"{_OFFLINE_ADVICE}"
        ) from error


def _download_files(repository: str, revision: str) -> Path:
    about = hub.model_info(
        repository, revision=None if revision == "main" else revision, timeout=_TIMEOUT_SECONDS
    )
    listing = {each.rfilename for each in about.siblings or ()}
    _check_listing(repository, listing)
    folder = Path(hub.hf_hub_download(repository, CONFIG, revision=revision)).parent
    _check_architecture(repository, folder / CONFIG)

    # The folder is named for its commit, which holds even if the branch moves meanwhile.
    def download(file: str) -> None:
        hub.hf_hub_download(repository, file, revision=folder.name)

    def size_in_bytes(file: str) -> int:
        url = hub.hf_hub_url(repository, file, revision=folder.name)
        return hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS).size or 0

    # It is asked for even if it is not listed, so that the cache records its absence.
    with suppress(RemoteEntryNotFoundError):
        download(PREPROCESSING)
    if WEIGHTS not in listing:
        download(SHARD_INDEX)
    if missing := [path.name for path in weight_files(folder) if not path.exists()]:
        logger.info(
            "Downloading %s (%.0f MB, licence %s) from Hugging Face to %s. This happens once.",
            repository,
            sum(map(size_in_bytes, missing)) / 1e6,
            (about.card_data and about.card_data.license) or "not stated",
            hub.constants.HF_HUB_CACHE,
        )
    for file in missing:
        download(file)
    return folder


def _check_listing(name: str, listing: Collection[str]) -> None:
    if CONFIG not in listing:
        raise UserError(
            f"--pretrained {name} has no {CONFIG}; give a model in the format of transformers"
        )
    if WEIGHTS not in listing and SHARD_INDEX not in listing:
        raise UserError(
            f"--pretrained {name} has no {WEIGHTS}; pickled weights can run code and are not "
            "read, so convert them to safetensors"
        )


def _check_architecture(name: str, config: Path) -> None:
    kind = str(read_json(config).get("model_type", "not stated"))
    if kind == "dinov2_with_registers":
        raise UserError(
            f"{name} is a DINOv2 with register tokens, which are not supported; give the variant "
            "without them, such as facebook/dinov2-small"
        )
    if kind not in ARCHITECTURES:
        raise UserError(
            f"--pretrained takes a {' or a '.join(ARCHITECTURES)} in the format of transformers, "
            f"such as facebook/dinov2-small or microsoft/resnet-50; the type of {name} is {kind}"
        )
