"""Writing pictures and Matplotlib figures. `tiff_writing` writes scientific images and stacks.

Use `write_picture` for pixels and `write_figure` for a plot. A PNG file names this software in its
header, by which `core.paths` recognises it later.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, PngImagePlugin

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import SOFTWARE, check_picture_name
from tf_equivariant.core.storage import staged

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The longest side, in pixels, that each format's encoder accepts.
_LONGEST_SIDES = {".webp": 16_383, ".jpg": 65_500, ".jpeg": 65_500}


def write_picture(path: Path, pixels: np.ndarray) -> None:
    """Writes uint8 [H, W] or [H, W, 1 or 3] atomically. A PNG file also takes grey uint16."""
    check_picture_name(path)
    side = max(pixels.shape[:2])
    if side > (longest := _LONGEST_SIDES.get(path.suffix.lower(), side)):
        raise UserError(
            f"{path} would have a side of {side:,} px, and its format holds {longest:,}; use .png"
        )
    with staged(path) as partial:
        save_picture(partial, pixels)


def save_picture(path: Path, pixels: np.ndarray) -> None:
    """Writes a picture in place. This suits thousands of files, for which staging is too slow."""
    header = PngImagePlugin.PngInfo()
    header.add_text("Software", SOFTWARE)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    Image.fromarray(pixels).save(path, pnginfo=header)


def write_figure(path: Path, figure: "Figure", dpi: int = 100) -> None:
    """Renders a Matplotlib figure, with no display, and writes it as `write_picture` does."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    figure.set_dpi(dpi)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    write_picture(path, np.asarray(canvas.buffer_rgba())[..., :3])
