"""What the names of a folder's files say: the order of the frames, and which are channels."""

import logging
import re
from pathlib import Path

from tf_equivariant.data.layout import image_files
from tf_equivariant.errors import UserError

logger = logging.getLogger(__name__)

# A hyphen is a minus sign only where it cannot be the separator, as in `tilt_-10`.
_NUMBER = re.compile(r"(?P<minus>(?<![^_ =/])-)?(?P<digits>\d+(?:\.\d+)*)")
# Numbers are padded to this many digits on each side of the point, to be compared as text.
_DIGITS = 30
_STAINS = (
    "dapi|hoechst|fitc|tritc|e?[bcgry]fp|mcherry|tdtomato|txred|cy[357]|"
    "red|green|blue|bf|brightfield|dic|phase"
)
# How acquisition programs name a channel, the least ambiguous first: `Ch1`, `channel000`,
# MetaMorph's `w1DAPI`, a stain, and `c1`.
_CHANNEL_MARKS = [
    re.compile(rf"(?<![a-z]){mark}", re.IGNORECASE)
    for mark in (
        r"ch(?:an(?:nel)?)?[ _-]?\d+",
        r"w\d(?:[a-z][^_./]*)?(?=[_./])",
        rf"(?:{_STAINS})(?![a-z])",
        r"c[=_]?\d+",
    )
]


def frame_names(folder: Path) -> list[str]:
    """Returns the images below a folder, with t2 before t10, and t0.25 before t0.5."""
    if not (names := image_files(folder)):
        raise UserError(f"there are no images in {folder}, or in any folder below it")
    runs = [number["digits"].split(".") for name in names for number in _NUMBER.finditer(name)]
    fractions = {run[1] for run in runs if len(run) == 2}
    # Nobody writes both 1.9 and 1.10 as decimals, so in such a folder the point joins two counters.
    padded = any(len(each) > 1 and each.endswith("0") for each in fractions)
    decimals = not padded or len(set(map(len, fractions))) == 1

    def sortable(number: re.Match[str]) -> str:
        parts = number["digits"].split(".")
        whole, fraction = parts if decimals and len(parts) == 2 else (parts.pop(0), "")
        value = int(whole + fraction[:_DIGITS].ljust(_DIGITS, "0"))
        text = str(10 ** (2 * _DIGITS) + (-value if number["minus"] else value))
        counters = [] if fraction else parts
        return "".join([text.zfill(2 * _DIGITS + 1), *(f".{x.zfill(_DIGITS)}" for x in counters)])

    return sorted(names, key=lambda name: _NUMBER.sub(sortable, name))


def by_time(names: list[str], single_channel: bool) -> list[list[str]]:
    """Returns each time's files: one for each channel if the names show channels, or else one.

    Args:
        names: The files, in order.
        single_channel: Whether each file has one channel, so that they can be stacked.
    """
    for mark in _CHANNEL_MARKS:
        times: dict[str, dict[str, str]] = {}
        for name in names:
            channel = "".join(mark.findall(name))
            times.setdefault(mark.sub("", name), {})[channel] = name
        channels = list(dict.fromkeys(channel for time in times.values() for channel in time))
        # With one time, the mark counts the frames; with a file for each, it is only their label.
        if "" in channels or not 1 < len(times) < len(names):
            continue
        if single_channel and len(times) * len(channels) == len(names):
            logger.info("reading %s as the channels of each time", ", ".join(channels))
            return [[time[channel] for channel in channels] for time in times.values()]
        logger.warning(
            "the names show the channels %s, but %s, so each file is taken for a time of its own; "
            "give each channel a folder of its own",
            ", ".join(channels),
            "some times lack one" if single_channel else "each file has several channels",
        )
        break
    return [[name] for name in names]
