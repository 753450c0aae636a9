"""Plants synthetic defects in some frames of any folder, to make a set that `defects` takes.

It reads no labels, so choices can be made on such a set and then tested on real defects. A defect
is a spot, a scratch, a stain or a piece of another texture, of a random size and strength.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage
from skimage import data

KINDS = ("spot", "scratch", "stain", "texture")
# The share of the frames that get a defect.
SHARE = 0.2


def outline(kind: str, shape: tuple[int, int], random: np.random.Generator) -> np.ndarray:
    """Returns a defect's opacity [H, W], from 0 to 1."""
    centre = random.uniform(0.15, 0.85, 2) * shape
    if kind == "scratch":
        angles = (
            random.uniform(0, 2 * np.pi) + random.normal(0, 0.25, random.integers(8, 25)).cumsum()
        )
        path = centre[::-1] + 4 * np.stack([np.cos(angles), np.sin(angles)], 1).cumsum(0)
        drawn = Image.new("F", shape[::-1])
        ImageDraw.Draw(drawn).line(path.ravel().tolist(), 1.0, int(random.integers(2, 4)))
        return ndimage.gaussian_filter(np.asarray(drawn), 0.6)
    radius = random.uniform(*{"spot": (3, 8), "stain": (20, 50), "texture": (10, 30)}[kind])
    ragged = ndimage.gaussian_filter(random.normal(size=shape), radius / 2)
    distances = np.hypot(*(np.indices(shape) - centre[:, None, None])) / radius
    inside = distances + 0.25 * ragged / ragged.std() < 1
    return ndimage.gaussian_filter(inside.astype(float), radius / (5 if kind == "stain" else 10))


def plant(frame: np.ndarray, kind: str, random: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Returns a frame [H, W, 3] with a defect, and the defect's mask [H, W]."""
    height, width = shape = frame.shape[:2]
    opacity = outline(kind, shape, random)
    change = random.choice([-1, -1, 1]) * random.uniform(0.3, 0.7) * (0.6 if kind == "stain" else 1)
    if kind == "texture":
        texture = np.tile([data.gravel, data.grass][random.integers(2)](), (4, 4))[:height, :width]
        change = change * (texture / texture.mean() - 1) * 1.5
    return (frame * (1 + opacity * change)[..., None]).clip(0, 255).astype(np.uint8), opacity > 0.4


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.regions.planted", description=__doc__)
    parser.add_argument("folder", type=Path, help="has JPEG frames of up to 2,048 px")
    parser.add_argument("out", type=Path)
    parser.add_argument("--frames", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random = np.random.default_rng(arguments.seed)
    files = random.permutation(sorted(map(str, arguments.folder.rglob("*.jpg"))))[
        : arguments.frames
    ]
    for folder in "images", "masks":
        (arguments.out / folder).mkdir(parents=True)
    for number, file in enumerate(files):
        frame, name = np.asarray(Image.open(file).convert("RGB")), f"{number:04}.png"
        if number < SHARE * len(files):
            frame, mask = plant(frame, KINDS[number % len(KINDS)], random)
            Image.fromarray(mask).save(arguments.out / "masks" / name)
        Image.fromarray(frame).save(arguments.out / "images" / name)


if __name__ == "__main__":
    main()
