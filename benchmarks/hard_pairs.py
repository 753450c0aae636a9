"""Makes scenes for `benchmarks.real_pairs` out of large photographs, each hard in one way."""

import itertools
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from tf_equivariant import load_image
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.registration.motions import centre, similarity

_SIZE = (560, 760)  # height and width, in pixels
# Pictures are rendered this many times larger and then shrunk, so that they do not alias.
_SUPERSAMPLING = 3


class Shot(NamedTuple):
    zoom: float = 1.0  # at 1, it shows 60% of the photograph's width
    rotation: float = 0.0  # degrees
    slant: float = 0.0  # degrees, about the vertical
    shift: float = 0.0  # as a share of the width
    blur: float = 0.0  # the Gaussian's standard deviation, in pixels
    gain: float = 1.0
    quality: int = 92  # of JPEG


# The first shot of each is matched to the others.
KINDS = {
    "zoom": [Shot(2.6), Shot(1.1, 150), Shot(0.65, -110)],
    "closeup": [Shot(0.65), Shot(1.8, 25), Shot(2.6, 200)],
    "slant": [Shot(), Shot(slant=45, rotation=15), Shot(slant=62)],
    "blur": [Shot(), Shot(rotation=8, blur=3), Shot(shift=0.1, blur=6)],
    "compression": [Shot(), Shot(gain=0.15, quality=60), Shot(shift=0.05, quality=3)],
    "overlap": [Shot(1.3, shift=-0.35), Shot(1.3, 10, shift=0.25), Shot(1.3, shift=0.45)],
}


def render(photograph: np.ndarray, shot: Shot, path: Path, seed: int) -> np.ndarray:
    """Writes the picture; returns the matrix from the photograph's pixels to its own."""
    random, slant, width = np.random.default_rng(seed), np.radians(shot.slant), _SIZE[1]
    middle = centre(photograph.shape) + random.uniform(-20, 20, 2)
    scale = shot.zoom * width / (0.6 * photograph.shape[1])
    matrix = similarity(np.array([-shot.shift * width, 0]), 0, scale) @ similarity(-middle)
    matrix = np.array([[np.cos(slant), 0, 0], [0, 1, 0], [np.sin(slant) / 1_200, 0, 1]]) @ matrix
    matrix = similarity(centre(_SIZE), shot.rotation) @ matrix
    finer = similarity(np.full(2, (_SUPERSAMPLING - 1) / 2), 0, _SUPERSAMPLING) @ matrix
    large = [_SUPERSAMPLING * side for side in _SIZE[::-1]]
    image = cv2.warpPerspective(photograph, finer, large, None, cv2.INTER_CUBIC)
    image = cv2.resize(np.float32(image), _SIZE[::-1], interpolation=cv2.INTER_AREA)
    image = cv2.GaussianBlur(image, (0, 0), shot.blur) if shot.blur else image
    image = shot.gain * image + random.normal(0, 2, (*_SIZE, 1))
    pixels = image.round().clip(0, 255).astype(np.uint8)[..., ::-1]
    cv2.imwrite(str(path), pixels, [cv2.IMWRITE_JPEG_QUALITY, shot.quality])
    return matrix


def main() -> None:
    parser = Parser("python -m benchmarks.hard_pairs", description=__doc__)
    parser.add_argument("photographs", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    arguments, seeds = parser.parse_args(), itertools.count()
    for path in arguments.photographs:
        photograph = load_image(path)
        for kind, shots in KINDS.items():
            (scene := arguments.out / f"{kind}-{path.stem}").mkdir(parents=True)
            first, *others = (
                render(photograph, shot, scene / f"img{number}.jpg", next(seeds))
                for number, shot in enumerate(shots, 1)
            )
            for number, matrix in enumerate(others, 2):
                np.savetxt(scene / f"H1to{number}p", matrix @ np.linalg.inv(first))


if __name__ == "__main__":
    with console():
        main()
