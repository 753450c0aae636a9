"""Fits the pretrained encoder's work to the size of the set and the time given. Use `schedule`.

The encoder costs tens of times more for an image than ours does. As the set grows, it sees all of
every image, then every image with its background merged, and then only a sample, to teach ours.
"""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_equivariant.core.errors import counted
from tf_equivariant.core.settings import Config
from tf_equivariant.data.loading import select
from tf_equivariant.recipes.joined import Frozen
from tf_equivariant.training.distillation import CANDIDATES_PER_IMAGE
from tf_equivariant.training.joining import JOINING_PASSES, in_detail, load_encoder, sample_of

# The encoder may work for this many minutes on top of the budget. Training is shortened by any
# excess, but by no more than this share. Past that, the encoder is distilled if it can be.
_GRACE_MINUTES = 2.5
_LARGEST_CUT = 0.5
# If the excess is over this many budgets, training is not cut, which would save too little.
_LONGEST_EXCESS = 2
# Merging tokens costs a little accuracy, so it must save at least this share of the time.
_LEAST_SAVING = 0.3
# A teacher works for this share of the budget, or for the grace if that is longer,
_TEACHING_SHARE = 0.5
# and on at least this many images, since a student would memorise fewer.
_FEWEST_TAUGHT = 2_000
# It sees at most this share of the set, or little would be saved. Smaller sets are always joined.
_MOST_TAUGHT = 1 / 3
# The images that are timed. The cost with merged tokens differs between images, and so needs more.
_TIMED_WHOLE = 8
_TIMED_MERGED = 48
# These are rough, for two cores. Our encoder and the assignment to clusters take this for an image,
_OWN_SECONDS = 0.0015
# and exporting, clustering and the report take this for a set.
_FIXED_SECONDS = 60


class Speeds(NamedTuple):
    """The seconds that one image takes."""

    reading: float
    whole: float = 0.0  # in the pretrained encoder, if there is one
    merged: float = np.inf  # the same, with its background's tokens merged


class Schedule(NamedTuple):
    settings: dict[str, Any]  # "minutes", and any of "merge_tokens" and "distil"
    description: str  # sentences that say how the encoder is used, and how long all will take


def time_encoder(config: Config, with_merging: bool) -> tuple[float, float]:
    """Returns the `whole` and `merged` seconds of `Speeds`, from a sample of the run's images."""
    encoder, selection = load_encoder(config), select(config.data)
    sample = in_detail(sample_of(selection, _TIMED_MERGED), encoder)
    large, images = sample.format, sample.read(slice(None))

    def seconds(merge_tokens: bool, count: int) -> float:
        model = Frozen(encoder, large, chunked=False, merge_tokens=merge_tokens)
        encode = tf.function(model.call, autograph=False)
        batches = np.resize(images, (count // _TIMED_WHOLE, _TIMED_WHOLE, *large.shape))
        encode(batches[0]).numpy()  # The first call traces the graph, and is not timed.
        began = time.perf_counter()
        for batch in batches:
            encode(batch).numpy()
        return (time.perf_counter() - began) / count

    whole = seconds(False, _TIMED_WHOLE)
    can_merge = with_merging and encoder.has_tokens
    is_needed = config.training.merge_tokens or _excess(len(selection.rows), whole) > 0
    return whole, seconds(True, _TIMED_MERGED) if can_merge and is_needed else np.inf


def schedule(
    minutes: float, count: int, speeds: Speeds, can_distil: bool, given: Mapping[str, Any]
) -> Schedule:
    """Plans for `count` images and a budget of `minutes`. The settings `given` are kept."""
    merges = given.get("merge_tokens", speeds.merged <= (1 - _LEAST_SAVING) * speeds.whole)
    seconds_each = min(speeds.merged, speeds.whole) if merges else speeds.whole
    excess, taught = _excess(count, seconds_each), given.get("distil")
    is_too_slow = excess > _LONGEST_EXCESS * minutes
    if taught is None and can_distil and 0 < _LARGEST_CUT * minutes < excess:
        affordable = 60 * max(_TEACHING_SHARE * minutes, _GRACE_MINUTES) / seconds_each
        taught = int(min(max(round(affordable, -2), _FEWEST_TAUGHT), _MOST_TAUGHT * count))
        taught = taught if taught >= _FEWEST_TAUGHT else None
    if not (taught or is_too_slow or excess <= 0):
        minutes = round(minutes - min(excess, _LARGEST_CUT * minutes), 2)

    settings = {"minutes": minutes} | ({"merge_tokens": True} if merges else {})
    passes = min(taught, count) if taught else _passes(count)
    # A joined export reads the images a second time, at a larger size.
    reads = count + (passes if speeds.whole else 0)
    encoded = count + min(CANDIDATES_PER_IMAGE * (taught or 0), count)
    others = reads * speeds.reading + encoded * _OWN_SECONDS + _FIXED_SECONDS
    total = f"All of it will take {_duration(60 * minutes + passes * seconds_each + others)}."
    if not speeds.whole:
        return Schedule(settings, total)
    merged = ", with their background merged" if merges else ""
    whole_pass = _duration(count * seconds_each)
    seen = counted(count, "tile" if given.get("tiles") else "image") + merged
    if taught:
        use = (
            f"Distilling: the pretrained encoder will see {passes:,} of the {seen}, and ours will "
            f"learn its features. Joining it would take {whole_pass}."
        )
        return Schedule(settings | {"distil": taught}, f"{use} {total}")
    advice = "; --pretrained-size 112 takes a quarter of that" if is_too_slow else ""
    heading = "Joining" if minutes else "No training"
    use = f"{heading}: the pretrained encoder will see {seen}, in {whole_pass}{advice}."
    return Schedule(settings, f"{use} {total}")


def _passes(count: int) -> int:
    """Returns how many images the encoder sees in joining, and then embedding, `count` of them."""
    return count + min(2 * count, JOINING_PASSES)


def _excess(count: int, seconds_each: float) -> float:
    """Returns the minutes by which joining exceeds the grace."""
    return _passes(count) * seconds_each / 60 - _GRACE_MINUTES


def _duration(seconds: float) -> str:
    if seconds < 90:
        return "about a minute" if seconds > 40 else "under a minute"
    if seconds < 7_200:
        return f"about {seconds / 60:.0f} minutes"
    return f"about {seconds / 3_600:.1f} hours"
