"""Each file gives its own values, as it stores them, or is refused."""

import struct
from pathlib import Path

import imagecodecs
import mrcfile
import numpy as np
import pydicom
import pytest
import tifffile
from pydicom import uid

from tf_equivariant.core.errors import UserError
from tf_equivariant.data.format import ImageFormat
from tf_equivariant.data.images import load_image, read_frames, read_intensities
from tf_equivariant.data.io import open_stack

VALUES = np.random.default_rng(0).integers(0, 4_096, (3, 32, 48, 3), np.uint16)


def assert_frames(path, wanted):
    np.testing.assert_array_equal(read_frames(path), wanted, strict=True)


def write_ome_set(planes_of_images):
    """Takes, for each image of two channels, the number of the file that has each plane."""
    images, used = "", dict.fromkeys(range(3), 0)
    for number, files in enumerate(planes_of_images):
        planes = ""
        for channel, file in enumerate(files):
            planes += (
                f'<TiffData IFD="{used[file]}" FirstC="{channel}" PlaneCount="1">'
                f'<UUID FileName="{file}.ome.tif">urn:uuid:{file}</UUID></TiffData>'
            )
            used[file] += 1
        images += (
            f'<Image ID="Image:{number}"><Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="48" '
            f'SizeY="32" SizeC="2" SizeZ="1" SizeT="1">{planes}</Pixels></Image>'
        )
    for file, count in used.items():
        if count:
            tifffile.imwrite(
                f"{file}.ome.tif",
                VALUES[file].transpose(2, 0, 1)[:count],
                description=f'<?xml version="1.0"?><OME UUID="urn:uuid:{file}">{images}</OME>',
                photometric="minisblack",
                metadata=None,
            )


def test_each_position_of_an_ome_set_has_its_own_pixels_with_or_without_the_others():
    write_ome_set([(0, 0), (1, 1), (2, 2)])
    for position in range(3):
        assert_frames(f"{position}.ome.tif", VALUES[position, None, ..., :2])
        Path(f"{position}.ome.tif").unlink()


def test_an_ome_image_that_spans_files_is_read_file_by_file():
    write_ome_set([(0, 1)])
    for channel in range(2):
        assert_frames(f"{channel}.ome.tif", VALUES[channel, None, ..., :1])


@pytest.mark.parametrize("layout", [{"rowsperstrip": 8}, {"tile": (16, 16)}], ids=str)
@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits", "jpeg"])
def test_a_truncated_strip_or_tile_is_refused(layout, compression):
    tifffile.imwrite("x.tif", np.uint8(VALUES[0, ..., 0] // 16), compression=compression, **layout)
    with tifffile.TiffFile("x.tif") as file:
        last, length = file.pages[0].dataoffsets[-1], file.pages[0].databytecounts[-1]
    content = Path("x.tif").read_bytes()
    for end in last + length * 7 // 8, last:
        Path("x.tif").write_bytes(content[:end])
        with pytest.raises(UserError, match="truncated"):
            read_frames("x.tif")


def test_a_strip_that_decodes_to_too_few_pixels_is_refused():
    tifffile.imwrite("x.tif", VALUES[0, ..., 0], compression="packbits", rowsperstrip=16)
    with tifffile.TiffFile("x.tif", mode="r+") as file:
        lengths = file.pages[0].tags["StripByteCounts"]
        short = imagecodecs.packbits_encode(VALUES[0, :4, :, 0].tobytes())
        file.filehandle.seek(file.pages[0].dataoffsets[0])
        file.filehandle.write(short)
        lengths.overwrite((len(short), lengths.value[1]))
    with pytest.raises(UserError, match="strip"):
        read_frames("x.tif")


@pytest.mark.parametrize("white", [4_095, 65_535])
@pytest.mark.parametrize(("kind", "channels"), [(2, 1), (3, 3), (5, 1), (6, 3)])
def test_netpbm_keeps_its_values_and_its_own_white(kind, channels, white):
    values = VALUES[:1, ..., :channels]
    raster = (
        values.astype(">u2").tobytes() if kind > 3 else " ".join(map(str, values.flat)).encode()
    )
    content = f"P{kind}\n# 1 2 3\n48 32\n{white}\n".encode() + raster
    Path("x.pnm").write_bytes(content)
    assert_frames("x.pnm", values)
    assert np.abs(load_image("x.pnm") - values[0] * (255 / white)).max() < 0.51
    Path("x.pnm").write_bytes(content[:-99])
    with pytest.raises(UserError, match="truncated"):
        read_frames("x.pnm")


@pytest.mark.parametrize("container", ["jp2", "j2k"])
@pytest.mark.parametrize(("bits", "channels", "shift"), [(12, 1, 0), (16, 3, 0), (16, 1, -999)])
def test_jpeg_2000_keeps_its_values(container, bits, channels, shift):
    values = VALUES[0, ..., :channels].copy()
    values = values.astype(np.int16) + shift if shift else values
    encoded = imagecodecs.jpeg2k_encode(
        values.squeeze(), codecformat=container, bitspersample=bits, reversible=True
    )
    Path("x").write_bytes(encoded)
    assert_frames("x", values[None])


@pytest.mark.parametrize(
    ("stamp", "flags", "dtype"), [(b"IMOD", 0, np.uint8), (b"IMOD", 1, np.int8), (b"", 0, np.int8)]
)
def test_imods_flag_gives_the_sign_of_bytes(stamp, flags, dtype):
    values = np.arange(100, 164, dtype=np.uint8).reshape(8, 8)
    mrcfile.write("x.mrc", values.view(np.int8))
    with Path("x.mrc").open("r+b") as file:
        file.seek(152)
        file.write(struct.pack("<4si", stamp, flags))
    assert_frames("x.mrc", values.view(dtype)[None, ..., None])


def dicom(values, kind="MONOCHROME2", bits=12, **tags):
    header = pydicom.Dataset()
    header.SOPClassUID = uid.SecondaryCaptureImageStorage
    header.set_pixel_data(values, kind, bits)
    header.update(tags)
    return header


def rescale_group(slope, intercept):
    group, rescale = pydicom.Dataset(), pydicom.Dataset()
    rescale.RescaleSlope, rescale.RescaleIntercept = slope, intercept
    group.PixelValueTransformationSequence = [rescale]
    return group


def test_an_enhanced_dicom_is_rescaled_by_its_functional_groups():
    header = dicom(VALUES[..., 0])
    header.SharedFunctionalGroupsSequence = [rescale_group(2, -1_000)]
    groups = [pydicom.Dataset(), rescale_group(0.5, 7), pydicom.Dataset()]
    header.PerFrameFunctionalGroupsSequence = groups
    header.save_as("x", enforce_file_format=True)
    assert_frames("x", VALUES[..., :1])
    image = ImageFormat(32, 48, 1, (-1_000, 9_200))
    for number, (slope, intercept) in enumerate([(2.0, -1_000), (0.5, 7), (2.0, -1_000)]):
        wanted = (VALUES[number, ..., :1] * slope + intercept + 1_000) / 40
        assert np.abs(read_intensities(f"x#{number}", image) - wanted).max() < 0.51


@pytest.mark.parametrize("syntax", [uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless])
@pytest.mark.parametrize(
    ("values", "kind", "bits"),
    [
        (VALUES[..., 0], "MONOCHROME2", 12),
        (VALUES[..., 0].astype(np.int16) - 2_000, "MONOCHROME2", 16),
        (np.uint8(VALUES // 16), "RGB", 8),
    ],
    ids=["unsigned", "signed", "colour"],
)
def test_losslessly_compressed_dicom(syntax, values, kind, bits):
    def encode(frame):
        frame = np.ascontiguousarray(frame).view(f"u{frame.itemsize}")
        if syntax == uid.JPEGLSLossless:
            return imagecodecs.jpegls_encode(frame, out=4 * frame.nbytes)
        return imagecodecs.jpeg8_encode(frame, lossless=True, bitspersample=bits)

    header = dicom(values, kind, bits)
    header.PixelData = pydicom.encaps.encapsulate([bytes(encode(frame)) for frame in values])
    header["PixelData"].VR, header.file_meta.TransferSyntaxUID = "OB", syntax
    header.save_as("x", enforce_file_format=True)
    assert_frames("x", values.reshape(3, 32, 48, -1))


@pytest.mark.parametrize("scale", [257, 1], ids=["16-bit colours", "8-bit colours"])
def test_a_dicom_palette_of_16_bit_entries(scale):
    indices = np.uint8(VALUES[0, ..., 0] // 16)
    table = np.random.default_rng(1).integers(0, 256, (256, 3), np.uint16)
    header = dicom(indices, "PALETTE COLOR", 8)
    for colour, entries in zip(["Red", "Green", "Blue"], table.T * scale, strict=True):
        header.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        header.add_new(f"{colour}PaletteColorLookupTableData", "OW", entries.tobytes())
    header.save_as("x", enforce_file_format=True)
    np.testing.assert_array_equal(load_image("x"), table[indices])


@pytest.mark.parametrize(
    ("shape", "channels", "wanted"),
    [
        ((20, 100, 100, 65), None, (20, 100, 100, 65)),
        ((2, 40, 40, 200), None, (2, 40, 40, 200)),
        ((2, 90, 70, 30), None, (2, 90, 70, 30)),
        ((100, 100, 65), None, (1, 100, 100, 65)),
        ((100, 100, 65), 1, (100, 100, 65, 1)),
        ((70, 70, 90), None, (70, 70, 90, 1)),
        ((2, 5, 70, 30), None, (2, 70, 30, 5)),
    ],
)
def test_the_axes_of_an_array_of_many_channels(shape, channels, wanted):
    np.save("x.npy", np.zeros(shape, np.uint8))
    with open_stack(Path("x.npy"), channels) as stack:
        assert (stack.count, *stack.shape) == wanted
