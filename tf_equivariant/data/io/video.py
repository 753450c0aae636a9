"""The reader for video, through PyAV. Only `register` takes a video, so it is not in `READERS`."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tf_equivariant.data.io import reading
from tf_equivariant.data.io.stack import Refusal, Stack, from_extra

SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv")
# Whatever its name, a file may be a playlist, which would have FFmpeg open other files and hosts.
_ONLY_VIDEO = {"format_whitelist": "asf,avi,matroska,webm,mov,mp4,mpeg,mpegts,mpegvideo"}


@contextmanager
def open_video(path: Path) -> Iterator[tuple[Stack, float | None]]:
    """Yields a video's frames and the seconds between them. Reading in order is fastest."""
    with ExitStack() as files:

        def rewound() -> Any:
            files.close()
            av, file = from_extra("av", "video"), files.enter_context(path.open("rb"))
            video = files.enter_context(av.open(file, container_options=_ONLY_VIDEO))
            if not video.streams.video:
                raise Refusal("it holds no video")
            return video

        with reading(path):
            video = rewound()
            rate = video.streams.video[0].average_rate
            # The count in the header is often missing or wrong.
            count = sum(bool(each.size) and not each.is_discard for each in video.demux(video=0))
            frames = rewound().decode(video=0)
            latest, position = next(frames, None), 0
            if latest is None:
                raise Refusal("it holds no frames")
            form = latest.format
            grey = form.name.startswith(("gray", "ya"))
            bits = min(form.bits_per_pixel if form.is_bayer else form.components[0].bits, 16)
            wanted = [["rgb24", "rgb48le"], ["gray", "gray16le"]][grey][bits > 8]
            # FFmpeg stretches 10 or 12 bits over all 16, by repeating the highest in the lowest.
            padding = 16 - bits if bits > 8 else 0

        @functools.lru_cache(1)
        def frame(number: int) -> np.ndarray:
            nonlocal frames, latest, position
            with reading(path):
                if number < position:
                    frames, position = rewound().decode(video=0), -1
                while position < number:
                    latest, position = next(frames, None), position + 1
                if latest is None:
                    raise Refusal("this frame cannot be decoded")
                pixels = np.atleast_3d(latest.to_ndarray(format=wanted)) >> padding
                return np.rot90(pixels, round(latest.rotation / 90))

        first = frame(0)
        shape, axes = (first.shape[0], first.shape[1], first.shape[2]), "TYX" if grey else "TYXS"
        stack = Stack(count, shape, first.dtype, axes, frame, colours=shape[2], rgb=not grey)
        yield stack, float(1 / rate) if rate else None
