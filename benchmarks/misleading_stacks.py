"""Checks that `register` is either right or not confident, on movies that mislead registration.

Each function in `KINDS` renders one kind of movie as frames [T, H, W]. They have fixed-pattern
noise, periodic scenes, or changes of appearance that could pass for motion.
"""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from benchmarks.tables import markdown
from tf_equivariant import register
from tf_equivariant.commands.console import Parser, console

# A confident frame is right if no corner is further than this from its place, in pixels.
TOLERANCE = 1.0


class Film:
    """One random movie: its size, its drift, and the parts from which its frames are made."""

    def __init__(self, seed: int, motion: str) -> None:
        self.random = random = np.random.default_rng(seed)
        self.size = tuple(random.choice([96, 128, 160, 200], 2))
        self.count = int(random.choice([6, 8, 12, 20]))
        self.y, self.x = np.indices(self.size)
        times = np.linspace(0, 1, self.count)[:, None]
        direction = np.exp(2j * np.pi * random.random())
        shifts = times * random.uniform(4, 14) * np.array([direction.real, direction.imag])
        if seed % 2:
            shifts = np.cumsum(random.normal(0, 1.5, (self.count, 2)), 0)
        angles = times[:, 0] * (0 if motion == "translation" else random.uniform(-0.08, 0.08))
        middle = (np.array(self.size[::-1]) - 1) / 2
        self.true = np.tile(np.eye(3), (self.count, 1, 1))
        for matrix, shift, angle in zip(self.true, shifts - shifts[0], angles, strict=True):
            matrix[:2, :2] = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
            matrix[:2, 2] = middle + shift - matrix[:2, :2] @ middle

    def held_still(self) -> "Film":
        self.true[:] = np.eye(3)
        return self

    def filmed(self, scene: np.ndarray) -> np.ndarray:
        """Returns the frames [T, H, W] of a scene of twice their size."""
        pixels = np.stack([self.x, self.y, np.ones(self.size)])
        places = np.einsum("tij,jhw->tihw", self.true, pixels)[:, 1::-1]
        margin = np.array(self.size)[:, None, None] // 2
        return np.array([ndimage.map_coordinates(scene, each + margin) for each in places])

    def texture(self) -> np.ndarray:
        """Returns frames of a smooth random scene with a deviation of 1."""
        noise = self.random.normal(size=np.multiply(self.size, 2))
        scene = ndimage.gaussian_filter(noise, self.random.uniform(1.5, 3.5))
        return self.filmed(scene / scene.std())

    def beads(self) -> np.ndarray:
        """Returns frames of about 25 blobs with a height of 1."""
        points = self.random.random(np.multiply(self.size, 2)) < 25 / self.x.size
        sigma = self.random.uniform(1.5, 3)
        return self.filmed(ndimage.gaussian_filter(1.0 * points, sigma) * 2 * np.pi * sigma**2)

    def scene(self) -> np.ndarray:
        """Returns frames of either kind, from about 0 to 1."""
        return self.beads() if self.random.random() < 0.5 else 0.5 + self.texture() / 5

    def blob(self, sigma: float, place: np.ndarray | None = None) -> np.ndarray:
        y, x = self.random.uniform(0.1, 0.9, 2) * self.size if place is None else place
        return np.exp(-((self.x - x) ** 2 + (self.y - y) ** 2) / (2 * sigma**2))

    def radius(self) -> np.ndarray:
        """Returns each pixel's distance from the centre, as a share of the shorter side."""
        return np.hypot(self.y - self.size[0] / 2, self.x - self.size[1] / 2) / min(self.size)

    def shot(self, light: np.ndarray) -> np.ndarray:
        """Returns what a camera records of this many photons: shot noise on a black level."""
        return 100.0 + self.random.poisson(light.clip(0))


def plain(film: Film) -> np.ndarray:
    return film.shot(20 + 150 * film.scene())


def dust(film: Film) -> np.ndarray:
    sigma, contrast = film.random.uniform(1.5, 4), film.random.uniform(15, 80)
    shade = np.prod([1 - 0.5 * film.blob(sigma) for _ in range(film.random.integers(5, 16))], 0)
    return film.shot((2000 + contrast * film.texture()) * shade)


def hot_pixels(film: Film) -> np.ndarray:
    hot = film.random.random(film.size) < film.random.choice([0.001, 0.003, 0.01])
    return film.shot(5 + 50 * film.scene() + hot * film.random.uniform(500, 3000, film.size))


def beam_stop(film: Film) -> np.ndarray:
    bar = (np.abs(film.x - film.size[1] / 2) < 7) & (film.y < 0.55 * film.size[0])
    glow = 1500 * np.exp(-(film.radius() ** 2) / film.random.uniform(0.05, 0.2))
    return film.shot((glow + 400 * film.beads()) * ~bar)


def aperture(film: Film) -> np.ndarray:
    inside = 1.0 * (film.radius() < film.random.uniform(0.35, 0.5))
    inside = ndimage.gaussian_filter(inside, film.random.uniform(0, 2))
    return film.shot((1000 + 200 * film.scene()) * inside)


def column_noise(film: Film) -> np.ndarray:
    offsets = film.random.normal(0, film.random.uniform(10, 60), film.size[1])
    rows = film.random.normal(0, 20 * film.random.integers(2), (film.size[0], 1))
    return film.shot(50 + 100 * film.scene()) + offsets + rows


def pixel_noise(film: Film) -> np.ndarray:
    offsets = film.random.normal(0, film.random.uniform(8, 30), film.size)
    return film.shot(50 + 100 * film.scene()) + offsets


def timestamp(film: Film) -> np.ndarray:
    frames, glyphs = film.shot(50 + 80 * film.scene()), film.random.random((10, 5, 3)) < 0.6
    for number, frame in enumerate(frames):
        text = np.hstack([np.pad(glyphs[int(digit)], 1) for digit in f"1204{7 * number:03}"])
        text = np.kron(text, np.ones((2, 2)))
        frame[4 : 4 + text.shape[0], 4 : 4 + text.shape[1]] = 1000 * text
    return frames


def moving_bars(film: Film) -> np.ndarray:
    angle, period = film.random.uniform(0, np.pi), film.random.uniform(5, 20)
    along = 2 * np.pi * (film.x * np.cos(angle) + film.y * np.sin(angle)) / period
    bars = np.sin(along + film.random.uniform(0, 2 * np.pi, (film.count, 1, 1)))
    return film.shot(50 + 150 * film.scene()) + film.random.uniform(15, 80) * bars


def lattice(film: Film) -> np.ndarray:
    y, x = np.indices([2 * side for side in film.size]) * 2 * np.pi / film.random.uniform(6, 16)
    film.true[:, :2, 2] *= 4
    return film.shot(200 + 50 * film.filmed(np.cos(x) + np.cos(y)))


def one_bead(film: Film) -> np.ndarray:
    scene = np.zeros(np.multiply(film.size, 2))
    scene[film.size] = 300 * 2 * np.pi * 3**2
    return film.shot(20 + film.filmed(ndimage.gaussian_filter(scene, 3)))


def cells_take_turns(film: Film) -> np.ndarray:
    cells = np.array([film.blob(5) for _ in range(5)])
    background = film.random.uniform(0, 3) * film.held_still().texture()
    return film.shot(25 + background + 300 * cells[np.arange(film.count) // 2 % 5])


def still(film: Film) -> np.ndarray:
    return plain(film.held_still())


def still_with_dust(film: Film) -> np.ndarray:
    return dust(film.held_still())


def still_and_bleaching(film: Film) -> np.ndarray:
    fading = np.linspace(1, 0.4, film.count)[:, None, None]
    return film.shot(20 + 200 * film.held_still().scene() * fading)


def still_and_flickering(film: Film) -> np.ndarray:
    cells = np.array([film.blob(3) for _ in range(30)])
    activity = 0.4 + film.random.random((film.count, 30)) ** 3
    film.held_still()
    return film.shot(20 + 200 * np.tensordot(activity, cells, 1))


def still_with_a_swimmer(film: Film) -> np.ndarray:
    path = np.linspace(0.3, 0.6, film.count)[:, None] * film.size
    parts = film.random.normal(0, 4, (4, 2))
    swimmer = np.array([sum(film.blob(2, place + part) for part in parts) for place in path])
    return film.shot(20 + 150 * (film.held_still().scene() + swimmer))


KINDS: list[Callable[[Film], np.ndarray]] = [
    plain,
    dust,
    hot_pixels,
    beam_stop,
    aperture,
    column_noise,
    pixel_noise,
    timestamp,
    moving_bars,
    lattice,
    one_bead,
    cells_take_turns,
    still,
    still_with_dust,
    still_and_bleaching,
    still_and_flickering,
    still_with_a_swimmer,
]


def errors(
    kind: Callable[[Film], np.ndarray], seed: int, motion: str, reference: str = "first"
) -> np.ndarray:
    """Returns the error in pixels of each frame but the first, or NaN if it is not confident."""
    film = Film(seed, motion)
    frames = register(kind(film), motion=motion, reference=reference)["frames"]
    matrices = np.array([frame["matrix"] for frame in frames])
    height, width = film.size
    corners = np.array([[0, width, width, 0], [0, 0, height, height], [1, 1, 1, 1]])
    found = np.linalg.inv(matrices[0]) @ matrices @ corners
    gaps = np.linalg.norm(found / found[:, 2:] - film.true @ corners, axis=1).max(1)
    return np.where([frame["confident"] for frame in frames], gaps, np.nan)[1:]


def main() -> None:
    parser = Parser("python -m benchmarks.misleading_stacks", description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--motion", default="translation")
    parser.add_argument("--reference", default="first")
    arguments = parser.parse_args()
    seeds, rows = range(arguments.first_seed, arguments.first_seed + arguments.seeds), []
    for kind in KINDS:
        found = [errors(kind, seed, arguments.motion, arguments.reference) for seed in seeds]
        gaps = np.concatenate(found)
        counts = (gaps <= TOLERANCE).sum(), np.isnan(gaps).sum(), (gaps > TOLERANCE).sum()
        rows.append([kind.__name__.replace("_", " ").capitalize(), *map(str, counts)])
    print(markdown(["Movie", "Right", "Not confident", "Confident and wrong"], rows))


if __name__ == "__main__":
    with console():
        main()
