"""Typed, frozen settings. Flags, `config.json` and the tuner's trials are all made from these.

A stored run lacks the fields added after it, so a new field's default must mean the old behaviour.
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError
from pydantic.dataclasses import dataclass

from tf_equivariant.errors import UserError, choose

T = TypeVar("T")
CHECKED = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
BUDGETS = ("epochs", "steps", "minutes")


def option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _square(size: Any) -> Any:
    sides = list(size) if isinstance(size, list | tuple) else [size]
    return sides * 2 if len(sides) == 1 else sides


Side = Annotated[int, Field(ge=4, le=1024)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_square)]
Channels = Annotated[Literal[1, 3], BeforeValidator(lambda n: int(n) if n in ("1", "3") else n)]


@dataclass(frozen=True, config=CHECKED)
class DataSettings:
    """Which images, and how they are read."""

    data: str = option(
        "digits", "digits, an image folder, an .npz file, a folder of IDX files or a TFDS name"
    )
    split: str = option("train", "train, test, validation or all")
    data_dir: str | None = option(None, "where TFDS keeps its data sets")
    labels: str | None = option(None, "a CSV of file name and label")
    strict: bool = option(False, "stop at a file that cannot be read, instead of skipping it")
    image_size: Size | None = option(
        None, "SIDE, or HEIGHT WIDTH, in pixels; by default the images' own, up to 64"
    )
    centre_crop: bool = option(False, "cut images to that shape, instead of stretching them")
    channels: Channels | None = option(None, "1 or 3; by default 1 if the images are grey")
    intensity_range: tuple[float, float] | None = option(
        None, "BLACK WHITE for images of more than 8 bits, such as 0 4095"
    )

    def __post_init__(self) -> None:
        if self.intensity_range and self.intensity_range[0] >= self.intensity_range[1]:
            raise ValueError("--intensity-range takes black first, then a higher white")


@dataclass(frozen=True, config=CHECKED)
class TrainingSettings:
    """The budget and the optimiser."""

    epochs: float | None = option(None, "budget in passes over the data", ge=0)
    steps: int | None = option(None, "budget in updates; 0 exports the untrained model", ge=0)
    minutes: float | None = option(None, "budget in minutes of training", ge=0)
    batch_size: int = option(128, "images in one update, over all replicas", ge=1)
    seed: int = option(0, "decides the initial weights and every random draw", ge=0, lt=2**31)
    optimizer: str = option("adam", "adam, muon, sgd, nesterov, rmsprop or lion")
    learning_rate: float = option(1e-3, "the peak rate", gt=0)
    schedule: Literal["cosine", "trapezoid", "constant", "aetv1-cifar", "aetv1-imagenet"] = option(
        "cosine",
        "the rate after the warm-up: cosine, trapezoid, constant, aetv1-cifar or aetv1-imagenet",
    )
    warmup: float = option(0.05, "share of the budget in which the rate rises", ge=0, lt=1)
    weight_decay: float = option(0.0, "decoupled decay of kernels, as in AdamW", ge=0)
    l2: float = option(0.0, "this times each weight is added to its gradient", ge=0)
    clip_norm: float | None = option(None, "limit on the global gradient's norm", gt=0)
    precision: Literal["auto", "float32", "bfloat16"] = option(
        "auto", "auto is bfloat16 where the hardware has it"
    )
    holdout: int = option(1000, "images kept out for scores; at most a tenth of all", ge=0)
    init_from: str | None = option(None, "a run folder whose weights start this run")

    def __post_init__(self) -> None:
        given = [flag(name) for name in BUDGETS if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"give one budget, not {' and '.join(given)}")


@dataclass(frozen=True, config=CHECKED)
class RunSettings:
    """Where the run happens. These may change when it resumes."""

    run_dir: str | None = option(None, "by default runs/METHOD-PRESET-DATA")
    export_dir: str | None = option(None, "by default exported_models/METHOD-PRESET-DATA")
    replicas: PositiveInt | None = option(
        None, "devices on this machine: by default every GPU; with no GPU, logical CPUs"
    )
    xla: Literal["auto", "on", "off"] = option("auto", "compile the step; auto does so on GPUs")
    checkpoint_seconds: float = option(20.0, "time between checkpoints", ge=0)
    worker_timeout: float = option(300.0, "seconds to wait for the other workers", gt=0)


@dataclass(frozen=True, config=CHECKED)
class EncoderSettings:
    """A backbone, its features, and the crops that it trains on."""

    backbone: str = option(
        "small", "quick, small, slim, tiny, nin, alexnet or a name in keras.applications"
    )
    last_block: str | None = option(None, "the backbone ends with this block")
    feature_layers: tuple[str, ...] = option(
        ("block2", "block3"), "the layers that make up the features", min_length=1
    )
    feature_grid: PositiveInt = option(2, "each is averaged over a grid of this side")
    mirror_features: bool = option(False, "with --flip, average them over the mirror image too")
    whiten_features: bool = option(False, "after training, damp their strongest directions")
    margin: int = option(0, "pixels on each side that only a shifted crop sees", ge=0)
    fill: Literal["reflect", "grey"] = option("reflect", "what a warp shows beyond the image")
    view_scale: float = option(0.75, "a training view's side over the image's", ge=0.25, le=1)
    crop_area: float = option(0.3, "the least share of the image in a crop", gt=0, le=1)
    largest_crop: float = option(1.0, "and the largest share", gt=0, le=1)
    crop_shift: float = option(0.0, "crops move by this share of a side", ge=0, le=0.5)
    flip: bool = option(True, "mirror half of the crops")
    colour_jitter: float = option(0.4, "strength of colour changes", ge=0, lt=1)
    sync_batch_norm: bool = option(False, "normalise over the global batch, not each replica's")


@dataclass(frozen=True, config=CHECKED)
class AETSettings(EncoderSettings):
    """The model that decodes homographies. The defaults are a plain AETv2 for small budgets."""

    decoder: Literal["turns", "corners", "matrix"] = option(
        "turns",
        "turns: a quarter turn and bounded offsets; corners: four free points; "
        "matrix: eight free entries",
    )
    decoder_grid: PositiveInt = option(2, "the decoder sees the last layer on a grid of this side")
    loss: Literal["geodesic", "corners", "matrix"] = option(
        "geodesic", "geodesic: loss (9); or the squared error of the corners or the matrix"
    )
    scale_range: float = option(0.2, "homographies scale by 1 ± this", ge=0, le=0.2)
    corner_shift: float = option(0.125, "and shift corners by this share of a side", ge=0, le=0.125)
    geodesic_weight: float = option(1.0, "weight of loss (9), or of the --loss in its place", ge=0)
    residual_weight: float = option(1.0, "λ in loss (9)", ge=0)
    turn_weight: float = option(1.0, "weight of the choice of turn", ge=0)
    contrastive_weight: float = option(1.0, "weight of agreement between crops", ge=0)
    crops: int = option(2, "of each image, for the contrastive term", ge=2, le=32)
    temperature: float = option(0.1, "of the contrastive term", gt=0)


@dataclass(frozen=True, config=CHECKED)
class SupervisedSettings(EncoderSettings):
    """The classifier that bounds what a backbone can learn."""

    classes: int | None = option(None, "by default as many as the data has", ge=2)


@dataclass(frozen=True, config=CHECKED)
class AlignerSettings:
    """The model that registers two images, and the pairs that it trains on."""

    patch_size: int = option(128, "a training patch's side", ge=32, le=512, multiple_of=8)
    pairs_per_image: PositiveInt = option(2, "cut from each image of a batch")
    rotation_range: float = option(180.0, "± degrees between two images", ge=0, le=180)
    zoom_range: float = option(2.0, "one may be this many times the other's scale", ge=1, le=8)
    shift_range: float = option(0.2, "patches move by this share of a side", ge=0, le=0.5)
    perspective_range: float = option(0.22, "and each corner by this share", ge=0, lt=0.25)
    brightness_range: float = option(0.3, "gain and gamma are 1 ± this", ge=0, lt=1)
    noise: float = option(6.0, "the largest deviation of added noise, in levels", ge=0)
    blur: float = option(1.2, "the largest deviation of added blur, in pixels", ge=0, le=8)
    geodesic_weight: float = option(10.0, "weight of loss (9)", ge=0)
    residual_weight: float = option(1.0, "λ in loss (9)", ge=0)
    sync_batch_norm: bool = option(False, "normalise over the global batch, not each replica's")


@dataclass(frozen=True, config=CHECKED)
class AESettings:
    """The fully connected autoencoder. The defaults are the AEAE paper's."""

    hidden_sizes: tuple[PositiveInt, ...] = option(
        (500, 500, 2000), "the encoder's layers; the decoder mirrors them", min_length=1
    )
    code_size: PositiveInt = option(15, "values in the code")
    padding: int = option(2, "black pixels added on each side", ge=0)


@dataclass(frozen=True, config=CHECKED)
class DAESettings(AESettings):
    """The denoising autoencoder."""

    dropout: float = option(0.2, "chance that an input value is dropped", ge=0, lt=1)


@dataclass(frozen=True, config=CHECKED)
class AEAESettings(AESettings):
    """The affine equivariant autoencoder. The defaults are the paper's objective (6)."""

    code_size: int = option(15, "values in the code; the last five are the pose", ge=6)
    rotation_range: float = option(20.0, "± degrees", ge=0, le=180)
    translation_range: float = option(3.0, "± pixels", ge=0)
    scale_range: float = option(0.1, "1 ± this", ge=0, lt=1)
    shear_range: float = option(20.0, "± degrees", ge=0, le=60)
    equivariance_weight: float = option(0.0, "weight of the last term of equation (5)", ge=0)
    slope_weight: float = option(0.0, "weight of the pose's lag behind t(σ), over a batch", ge=0)
    reconstruction_weight: float = option(1.0, "weight of each term of objective (6)", ge=0)
    contrastive_weight: float = option(
        0.0, "weight of agreement between views' contents, which then have unit length", ge=0
    )
    temperature: float = option(0.5, "of the contrastive term; lower gives more clusters", gt=0)
    neighbours: int = option(10, "one of this many like images counts as a view", ge=0, le=1_000)
    elastic: float = option(0.1, "a distorted view bends by this share of a side", ge=0, le=0.5)
    brightness_range: float = option(0.5, "and its gain is 1 ± this; gamma varies too", ge=0, lt=1)
    stroke_chance: float = option(0.0, "and this share of them get a stray stroke", ge=0, le=1)
    backbone: str | None = option(None, "convolutions before the dense layers, such as tiny")
    sync_batch_norm: bool = option(False, "normalise over the global batch, not each replica's")

    @property
    def ranges(self) -> tuple[float, ...]:
        """How far each of the five parameters strays from the identity's."""
        shift = self.translation_range
        return self.rotation_range, shift, shift, self.scale_range, self.shear_range


ModelSettings = EncoderSettings | AlignerSettings | AESettings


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
    """All that decides one training run."""

    method: str
    preset: str
    model: ModelSettings
    training: TrainingSettings
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    run: RunSettings = dataclasses.field(default_factory=RunSettings)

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
        values |= changes
        groups = {
            key: checked(type(group), {name: values[name] for name in dataclasses.asdict(group)})
            for key, group in self.groups().items()
        }
        return dataclasses.replace(self, **groups)
