import logging
import struct
import sys
from pathlib import Path

import imagecodecs
import mrcfile
import numpy as np
import pydicom
import pytest
import tifffile
from astropy.io import fits
from PIL import Image

from tests.helpers import picture, save, shared
from tf_equivariant import UserError, load_image, read_frames
from tf_equivariant.data.io import READERS, is_image

STACK = np.random.default_rng(0).integers(0, 4_096, (6, 18, 20, 5), np.uint16)
PAGES = STACK[..., :1]


def write_dicom(path, values, kind="MONOCHROME2", **tags):
    header = pydicom.Dataset()
    header.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    header.set_pixel_data(values, kind, 12)
    header.update(tags)
    header.save_as(path, enforce_file_format=True)


WRITERS = {
    "TIFF": lambda path, x: tifffile.imwrite(path, x, photometric="minisblack"),
    "NumPy": lambda path, x: np.save(Path(path).open("wb"), x),  # noqa: SIM115
    "FITS": fits.writeto,
    "MRC": mrcfile.write,
    "DICOM": write_dicom,
}


def assert_frames(path, wanted, **options):
    found = read_frames(path, **options)
    np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("kind", READERS)
def test_contract(kind):
    for name, values in {"still": PAGES[0, ..., 0], "stack": PAGES[..., 0]}.items():
        WRITERS[kind](name, values)
        assert is_image(name)
        assert_frames(name, values.reshape(-1, 18, 20, 1))
    Path("cut").write_bytes(Path("stack").read_bytes()[:-3_000])
    with pytest.raises(UserError, match=r"cannot read cut: .") as caught:
        read_frames("cut")
    assert "not an image" not in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "module"), [("FITS", "astropy.io.fits"), ("MRC", "mrcfile"), ("DICOM", "pydicom")]
)
def test_a_missing_extra_is_named(kind, module, monkeypatch):
    WRITERS[kind]("file", PAGES[0, ..., 0])
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"\[{kind.lower()}\]"):
        read_frames("file")


@pytest.mark.parametrize(
    "storage",
    [{}, {"byteorder": ">"}, {"compression": "lzw"}, {"compression": "zstd", "tile": (16, 16)}],
    ids=["plain", "big-endian", "lzw", "tiled"],
)
@pytest.mark.parametrize(
    ("order", "options"),
    [
        ((0, 3, 1, 2), {"imagej": True, "metadata": {"axes": "TCYX"}}),
        ((3, 0, 1, 2), {"ome": True, "metadata": {"axes": "CZYX"}}),
        ((0, 1, 2, 3), {"planarconfig": "contig", "bigtiff": True, "metadata": None}),
        ((0, 3, 1, 2), {"planarconfig": "separate", "metadata": None}),
        ((0, 3, 1, 2), {}),
        ((0, 1, 2, 3), {}),
    ],
    ids=["ImageJ", "OME", "samples", "planes", "bare", "bare, channels last"],
)
def test_a_tiffs_axes_are_sorted(order, options, storage):
    tifffile.imwrite(
        "x.tif", STACK.transpose(order), photometric="minisblack", **options, **storage
    )
    assert_frames("x.tif", STACK)


def test_unnamed_pages_are_frames_unless_that_many_channels_are_expected():
    with tifffile.TiffWriter("x.tif") as file:
        for page in PAGES:
            file.write(page[..., 0])
    assert_frames("x.tif", PAGES)
    assert_frames("x.tif", PAGES.transpose(3, 1, 2, 0), channels=6)
    np.save("x.npy", np.asfortranarray(STACK[0].astype(">f8")))
    assert_frames("x.npy", STACK[:1].astype(float))
    assert read_frames("x.npy", channels=18).shape == (1, 20, 5, 18)


def test_what_is_left_out_of_a_file_is_said(caplog):
    with tifffile.TiffWriter("sizes.tif") as file:
        file.write(PAGES[0, ..., 0])
        file.write(PAGES[0, :9, :, 0])
    fits.HDUList([fits.PrimaryHDU(), *map(fits.ImageHDU, PAGES[:2, ..., 0])]).writeto("two.fits")
    for name in "sizes.tif", "two.fits":
        assert_frames(name, PAGES[:1])
    tifffile.imwrite("cut.tif", PAGES[..., 0], compression="zlib", metadata=None)
    with tifffile.TiffFile("cut.tif") as file:
        Path("cut.tif").write_bytes(Path("cut.tif").read_bytes()[: file.pages[3].offset])
    assert_frames("cut.tif", PAGES[:3])
    tifffile.imwrite("stains.tif", STACK[0].transpose(2, 0, 1), imagej=True)
    load_image("stains.tif")
    said = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    for line, words in zip(said, ["1 further", "of its 2", "damaged", "1 of its 5"], strict=True):
        assert words in line


def test_pictures_keep_their_own_channels_depth_and_frames():
    deep = STACK[0] * np.uint16(16)
    for channels in 1, 2, 3, 4:
        Path("x.png").write_bytes(imagecodecs.png_encode(deep[..., :channels].copy()))
        assert_frames("x.png", deep[None, ..., :channels])
    frames = np.stack([picture(seed=seed) for seed in range(3)])
    save("x.png", frames[0], save_all=True, append_images=list(map(Image.fromarray, frames[1:])))
    assert_frames("x.png", frames)
    assert_frames(save("x.bmp", frames[0, ..., 0]), frames[:1, ..., :1])


def test_what_a_tiffs_values_mean():
    colour, grey = picture(), picture()[..., :1]
    table = np.random.default_rng(0).integers(0, 256, (3, 256), np.uint16)
    half = np.dstack([colour // 2, np.full_like(grey, 128)])
    for wanted, values, options in [
        (grey, 65_535 - grey * np.uint16(257), {"photometric": "miniswhite"}),
        (grey // 16 * 17, grey // 16, {"bitspersample": 4}),
        (255 * (grey > 99), grey > 99, {"photometric": "minisblack"}),
        (255 * (grey > 99), grey <= 99, {"photometric": "miniswhite"}),
        (table.T[grey[..., 0]], grey, {"colormap": table * 257}),
        (colour // 2 + 127, half, {"extrasamples": ["assocalpha"]}),
        (np.rot90(colour, -1), colour, {"extratags": [(274, "H", 1, 6)]}),
        (colour, np.float32(colour / 255).transpose(2, 0, 1), {"photometric": "rgb"}),
    ]:
        tifffile.imwrite("x.tif", values.squeeze(), **options)
        assert np.abs(load_image("x.tif") - wanted.astype(int)).max() <= 1, options


def test_dicom_is_shown_through_its_rescaling():
    values = PAGES[0, ..., 0]
    write_dicom("ct", values, RescaleSlope=2, RescaleIntercept=-1_000)
    write_dicom("film", 4_095 - values, "MONOCHROME1")
    assert_frames("ct", PAGES[:1])
    for name, limits in ("ct", (-1_000, 7_190)), ("film", (0, 4_095)):
        assert np.abs(load_image(name, limits) - PAGES[0] * (255 / 4_095)).max() < 0.51


def test_refusals_give_the_true_reason_before_decoding():
    def npy(shape):
        with Path("x.npy").open("wb") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "u1", "fortran_order": False, "shape": shape}
            )
            file.truncate(128 + np.prod(shape))  # Sparse.
        return "x.npy"

    for shape, reason in {
        (9_000, 9_000): "80,000,000 pixels",
        (8_000, 8_000, 6): "320,000,000 values",
        (5_000_001, 4, 4): "5,000,000 frames",
        (5_000, 1_000, 1_000): "4 GiB",
        (7,): r"shape \[7\]",
    }.items():
        with pytest.raises(UserError, match=reason):
            read_frames(npy(shape))
    np.save("objects.npy", np.array([{}, {}]))
    tifffile.imwrite("complex.tif", np.zeros((4, 4), np.complex64))
    tifffile.imwrite("raw.tif", PAGES[0, ..., 0], photometric="cfa")
    tifffile.imwrite("bands.tif", STACK[0], planarconfig="contig", photometric="minisblack")
    fits.BinTableHDU.from_columns([fits.Column("a", "E", array=[1])]).writeto("table.fits")
    Path("stub.tif").write_bytes(b"II*\0" + struct.pack("<I", 999))
    reasons = ["pickled", "complex64", "raw file", "5 channels", "only tables", "damaged"]
    names = ["objects.npy", "complex.tif", "raw.tif", "bands.tif", "table.fits", "stub.tif"]
    for name, reason in zip(names, reasons, strict=True):
        with pytest.raises(UserError, match=f"{name}: .*{reason}"):
            load_image(name)


def test_the_reported_files():
    folder = shared("samples/reported")
    ranges = {
        "planar12_zip": (0, 4_080),
        "signed8": (-128, 127),
        "big_endian_signed16": (-1_000, 1_040),
    }
    for wanted in (folder / "expected").iterdir():
        (path,) = [
            p for kind in ("wrong", "refused") for p in (folder / kind).glob(f"{wanted.stem}.*")
        ]
        error = load_image(path, ranges.get(path.stem)) - np.asarray(
            Image.open(wanted).convert("RGB"), int
        )
        known = ~np.isnan(read_frames(path)[0, ..., 0])
        assert np.abs(error)[known].max() <= 1, path
    assert read_frames(folder / "wrong/two_channels_last.tif").shape == (1, 12, 20, 2)
    for name, reason in {"raw.dng": "raw file", "two_channels_last.tif": "2 channels"}.items():
        with pytest.raises(UserError, match=reason):
            load_image(folder / "wrong" / name)


def test_real_scientific_files():
    libraries = {".fits": fits.getdata, ".mrcs": mrcfile.read}
    shapes = {
        "181": (20, 1),
        "E34": (5, 1),
        "L7_": (1, 6),
        "RGB": (1, 4),
        "rel": (5, 1),
        "tes": (1, 3),
    }
    for path in shared("data/formats").iterdir():
        found, wanted = read_frames(path), libraries.get(path.suffix, tifffile.imread)(path)
        assert found.shape[::3] == shapes.get(path.name[:3], (1, 1)), path
        wanted = wanted.transpose(1, 2, 0) if path.stem == "test_still_stack" else wanted
        assert found.dtype.name == wanted.dtype.name
        np.testing.assert_array_equal(found, wanted.reshape(found.shape))
