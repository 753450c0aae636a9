"""Typed, frozen settings, from which flags, `config.json` and the tuner's trials are all made.

`Config` holds the four groups that decide a run. A method declares its own group with
`setting_group` and `option`. Stored models are relative to the defaults, so see `migrations` before
changing one.
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar, dataclass_transform

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)
from pydantic.dataclasses import dataclass
from pydantic.fields import FieldInfo

from tf_equivariant.core.errors import UserError, choose

T = TypeVar("T")
BUDGETS = ("epochs", "steps", "minutes")
# The channels of an image. More bands make every first layer, and the cache, larger.
MOST_CHANNELS = 64


@dataclass_transform()
def setting_group(kind: type[T]) -> type[T]:
    """Turns a class of `option` fields into frozen settings, which check and convert their values.

    A subclass changes an inherited default by assigning a plain value, which keeps the setting's
    description and limits.

    Example:
        >>> from tf_equivariant.recipes import ModelSettings, option, setting_group
        >>> @setting_group
        ... class Settings(ModelSettings):
        ...     width: int = option(64, "channels of the first layer", ge=1)
        >>> Settings(width="32")
        Settings(width=32)
    """
    for name, inherited in getattr(kind, "__pydantic_fields__", {}).items():
        if name in vars(kind) and not isinstance(default := vars(kind)[name], FieldInfo):
            field = option(default, inherited.description)
            field.metadata = list(inherited.metadata)
            setattr(kind, name, field)
    config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    return dataclass(kind, frozen=True, config=config)  # type: ignore[return-value]


def option(default: Any, description: str, **limits: Any) -> Any:
    """Declares a setting, and so a flag. `limits` are pydantic's, such as `ge=0`.

    Example:
        >>> from tf_equivariant.recipes import option
        >>> option(0.1, "temperature of the contrastive loss", gt=0).default
        0.1
    """
    return Field(default, description=description, **limits)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _square(size: Any) -> Any:
    sides = list(size) if isinstance(size, list | tuple) else [size]
    return sides * 2 if len(sides) == 1 else sides


Side = Annotated[int, Field(ge=4, le=1024)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_square)]
Frames = Literal["first", "each", "mean", "max"]


@setting_group
class DataSettings:
    """Which images, and how they are read."""

    data: str = option(
        "digits", "digits, an image folder, a stack, an .npz file, IDX files or a TFDS name"
    )
    split: str = option("train", "train, test, validation or all")
    data_dir: str | None = option(None, "where TFDS keeps its data sets")
    labels: str | None = option(None, "a table of file name and label")
    id_column: str | None = option(None, "the heading of the table's column of image names")
    label_column: str | None = option(None, "the heading of the table's column of labels")
    strict: bool = option(False, "stop at a file that cannot be read, instead of skipping it")
    image_size: Size | None = option(
        None, "SIDE, or HEIGHT WIDTH, in pixels; by default the images' own, up to 64"
    )
    channels: int | None = option(
        None, "image channels; by default the data's, or 1 if grey", ge=1, le=MOST_CHANNELS
    )
    intensity_range: tuple[float, float] | None = option(
        None, "black and white in high-bit-depth images, such as 0 4095; by default estimated"
    )
    fit: Literal["stretch", "crop", "pad"] | None = option(
        None,
        "how images are fitted to --image-size; by default stretch, and pad uses their background",
    )
    keep_size: bool = option(False, "pad, with one scale for all, so that small objects stay small")
    zoom: float = option(1.0, "keep only the centre: 3 keeps a third of each side", ge=1, le=1_000)
    pick_channels: tuple[NonNegativeInt, ...] | None = option(
        None, "use only these channels, counted from 0", min_length=1, max_length=MOST_CHANNELS
    )
    colour: bool | None = option(
        None, "whether the channels are colours, not stains or bands; by default as the files say"
    )
    frames: Frames | None = option(
        None, "read a stack as its first frame, as separate images, or as a mean or max projection"
    )
    intensity_curve: Literal["linear", "asinh"] | None = option(
        None, "asinh brings out faint detail in high-bit-depth data"
    )
    no_data: float | None = option(None, "the value that marks a missing pixel, as NaN does")
    keep_masks: bool = option(
        False, "also read the segmentation masks that lie beside their images"
    )
    files: str | None = option(
        None, 'read only some files of the --data folder: a JSON file of {"files": [NAME, ...]}'
    )
    objects: str | None = option(
        None,
        "work on objects: a COCO or CSV file; a folder of VOC XML, YOLO text or masks; auto to "
        "find them; or whole if each file is one",
    )
    tiles: int | None = option(None, "work on square tiles of this side, in pixels", ge=8, le=8_192)
    box_margin: float | None = option(
        None, "context around an object, as a share of its longer side; by default 0.1", ge=0, le=5
    )
    hide_neighbours: bool | None = option(
        None, "paint other objects out of each crop, by the masks"
    )

    def __post_init__(self) -> None:
        if self.objects and self.tiles:
            raise ValueError("give --objects or --tiles, not both")
        if self.intensity_range and self.intensity_range[0] >= self.intensity_range[1]:
            raise ValueError("--intensity-range takes black first, then a higher white")
        if self.keep_size and self.fit not in (None, "pad"):
            raise ValueError(f"--keep-size pads, so it cannot go with --fit {self.fit}")


@setting_group
class TrainingSettings:
    """The training budget, the optimiser, and any weights to start from or to join.

    Example:
        >>> from tf_equivariant.recipes import TrainingSettings
        >>> TrainingSettings(optimizer="muon", minutes=5).batch_size
        128
    """

    epochs: float | None = option(None, "budget in passes over the data", ge=0)
    steps: int | None = option(None, "budget in updates; 0 exports the untrained model", ge=0)
    minutes: float | None = option(None, "budget in minutes of training", ge=0)
    batch_size: int = option(128, "images in one update, over all replicas", ge=1)
    seed: int = option(0, "decides the initial weights and every random draw", ge=0, lt=2**31)
    optimizer: str = option("adam", "adam, muon, sgd, nesterov, rmsprop or lion")
    learning_rate: float = option(1e-3, "the peak learning rate", gt=0)
    schedule: Literal["cosine", "trapezoid", "constant", "aetv1-cifar", "aetv1-imagenet"] = option(
        "cosine", "the learning rate schedule after the warm-up"
    )
    warmup: float = option(0.05, "fraction of the budget for the rate's warm-up", ge=0, lt=1)
    weight_decay: float = option(0.0, "decoupled weight decay of kernels, as in AdamW", ge=0)
    l2: float = option(0.0, "L2 penalty: this times each weight is added to its gradient", ge=0)
    clip_norm: float | None = option(None, "clip gradients to this global norm", gt=0)
    precision: Literal["auto", "float32", "bfloat16"] = option(
        "auto", "auto is bfloat16 where the hardware has it"
    )
    holdout: int = option(1000, "images held out for validation; at most a tenth of all", ge=0)
    init_from: str | None = option(None, "a run folder, of any method, to take weights from")
    pretrained: str | None = option(
        None,
        "a frozen encoder to export beside the trained one: a folder, or a Hugging Face name such "
        "as facebook/dinov2-small; with --steps 0, only this encoder is exported",
    )
    pretrained_size: Size | None = option(
        None, "the pretrained encoder's input size, in pixels; by default its own"
    )
    pretrained_share: float = option(
        0.55, "the pretrained encoder's share of the features' variance", ge=0, le=1
    )
    merge_tokens: bool = option(
        False, "a pretrained transformer merges the patches of plain background, which is quicker"
    )

    @property
    def trains_nothing(self) -> bool:
        return 0 in (self.steps, self.epochs, self.minutes)

    def __post_init__(self) -> None:
        given = [flag(name) for name in BUDGETS if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"give one budget, not {' and '.join(given)}")


@setting_group
class RunSettings:
    """Where the run happens. These may change when it resumes."""

    run_dir: str | None = option(None, "by default runs/METHOD-PRESET-DATA")
    export_dir: str | None = option(None, "by default exported_models/METHOD-PRESET-DATA")
    replicas: PositiveInt | None = option(
        None, "devices on this machine: by default every GPU; with no GPU, logical CPUs"
    )
    xla: Literal["auto", "on", "off"] = option("auto", "compile the step; auto does so on GPUs")
    deterministic: bool = option(False, "on a GPU, use only kernels that repeat exactly; slower")
    checkpoint_seconds: float = option(20.0, "seconds between checkpoints", ge=0)
    worker_timeout: float = option(300.0, "seconds to wait for the other workers", gt=0)


@setting_group
class ModelSettings:
    """The base class of a method's own settings. Each field becomes a flag of its trainer.

    Example:
        >>> from tf_equivariant.recipes import ModelSettings, option, setting_group
        >>> @setting_group
        ... class Settings(ModelSettings):
        ...     dropout: float = option(0.1, "probability of dropping a unit", ge=0, lt=1)
        >>> Settings().dropout
        0.1
    """

    def search_space(self) -> dict[str, str]:
        """Returns what the tuner varies beside the learning rate, as "LOW:HIGH" or "A,B,C"."""
        return {}


def checked(kind: type[T], values: Mapping[str, Any]) -> T:
    """Makes settings from numbers or text, or raises one line that names the flag at fault."""
    try:
        return kind(**values)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            raise UserError(reason) from error
        name = str(fault["loc"][0])
        reason = "it needs more values" if fault["type"] == "missing" else reason
        raise UserError(
            f"{flag(name)} cannot be {values[name]!r}: {reason[0].lower()}{reason[1:]}"
        ) from error


@dataclasses.dataclass(frozen=True)
class Config:
    """Every setting of one training run."""

    method: str
    preset: str
    model: ModelSettings
    training: TrainingSettings
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    run: RunSettings = dataclasses.field(default_factory=RunSettings)
    # The settings that the preset changed to suit the budget. The user did not give them.
    suited: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)

    def groups(self) -> dict[str, Any]:
        return {"data": self.data, "training": self.training, "model": self.model, "run": self.run}

    def flat(self) -> dict[str, Any]:
        """Returns every setting by name; names are unique across the groups."""
        groups = map(dataclasses.asdict, self.groups().values())
        return {name: value for group in groups for name, value in group.items()}

    def replace(self, /, **changes: Any) -> Self:
        """Returns a checked copy with some settings changed. A new budget replaces the old."""
        values = self.flat()
        for name in changes:
            choose(values, name, "setting")
        if any(name in changes for name in BUDGETS):
            values |= dict.fromkeys(BUDGETS)
        if changes.get("keep_size") and values["fit"] == "crop":
            values["fit"] = None  # --keep-size pads, so a preset's cropping gives way to it.
        values |= changes
        groups = {
            key: checked(type(group), {name: values[name] for name in dataclasses.asdict(group)})
            for key, group in self.groups().items()
        }
        return dataclasses.replace(self, **groups)
