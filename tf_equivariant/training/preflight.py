"""The mistakes in a training command that show without TensorFlow."""

import os
from pathlib import Path

from tf_equivariant.data.folder import ImageFolder
from tf_equivariant.data.label_files import may_have_splits
from tf_equivariant.data.loading import source_kind
from tf_equivariant.settings import Config
from tf_equivariant.training.checkpoints import has_trained
from tf_equivariant.training.run_folder import RunFolder, as_begun, default_folders


def check_command(config: Config) -> None:
    """Refuses at once what the run itself would refuse some seconds later."""
    data, kind = config.data, source_kind(config.data.data)
    file_splits = data.labels and may_have_splits(Path(data.labels))
    # Other sources read their images as they open, which is too slow to do twice.
    if kind is ImageFolder and data.frames != "each" and not file_splits:
        kind(data).catalog.in_split(data.split)
    if os.environ.get("TF_CONFIG"):
        return  # Only the chief's folders count.
    folder, origin = RunFolder(default_folders(config)[0]), config.training.init_from
    begun = folder.stored() if has_trained(folder.checkpoints) else None
    if not origin:
        folder.check_settings(as_begun(config, begun.settings if begun else None))
    elif not begun:
        RunFolder(Path(origin)).stored()
