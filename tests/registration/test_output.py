"""The written stack means what its source meant."""

from pathlib import Path

import av
import numpy as np
import pydicom
import pytest
import tifffile

from tests.helpers import filmed, texture
from tf_equivariant import read_frames, register
from tf_equivariant.registration.motions import similarity
from tf_equivariant.registration.resampling import warp_image

SIZE, INNER = (56, 72), np.s_[8:-8, 8:-8]
SCENE = texture(120, 140)[..., :1]
SHIFTS = np.array([[0, 0], [1.5, -0.5], [-2.5, 1.5]])
FRAMES = np.uint8([filmed(SCENE, similarity(each), SIZE)[..., 0].round() for each in SHIFTS])


def stack_file(name, values, **options):
    Path(name).parent.mkdir(exist_ok=True)
    tifffile.imwrite(name, values, **{"photometric": "minisblack", **options})
    return name


def assert_steady(frames, wanted, tolerance):
    for frame in frames:
        np.testing.assert_allclose(np.float64(frame[INNER]), wanted[INNER], atol=tolerance)


@pytest.mark.parametrize("ome", [False, True])
def test_a_file_for_each_channel_makes_one_stack_of_channels(ome):
    for time, frame in enumerate(FRAMES):
        stack_file(f"frames/Ch1_{time}.tif", frame, ome=ome)
        stack_file(f"frames/Ch2_{time}.tif", 255 - frame, ome=ome)
    assert len(register("frames", "out.tif")["frames"]) == 3
    with tifffile.TiffFile("out.tif") as file:
        assert file.series[0].axes == "TCYX"
    assert_steady(read_frames("out.tif"), np.dstack([FRAMES[0], 255 - FRAMES[0]]), 2)


def test_each_dicom_file_is_rescaled_even_if_it_begins_as_a_tiff_file_does():
    Path("slices").mkdir()
    for slope in 1, 2, 4:
        header = pydicom.Dataset()
        header.SOPClassUID, header.SOPInstanceUID = pydicom.uid.CTImageStorage, f"1.2.{slope}"
        header.set_pixel_data(np.uint16(FRAMES[0]) * (4 // slope), "MONOCHROME2", 16)
        if slope > 1:
            header.RescaleSlope, header.RescaleIntercept = slope, 0
        header.preamble = b"II*\0\xff\xff\xff\0".ljust(128, b"\0")
        header.save_as(f"slices/{slope}.dcm", enforce_file_format=True)
    register("slices", "out.tif")
    assert_steady(read_frames("out.tif")[..., 0], 4.0 * FRAMES[0], 0.5)
    register("slices/4.dcm", "one.tif", reference="slices/1.dcm")
    assert_steady(read_frames("one.tif")[..., 0], 4.0 * FRAMES[0], 0.5)


@pytest.mark.parametrize("source", ["frames", "stack.tif"])
def test_a_palette_is_applied_before_the_frames_are_moved(source):
    def shuffled(name, levels, seed):
        order = np.random.default_rng(seed).permutation(256)
        palette = np.uint16([257 * order] * 3)
        stack_file(name, np.uint8(order.argsort())[levels], photometric="palette", colormap=palette)

    shuffled("stack.tif", FRAMES, 0)
    for time, frame in enumerate(FRAMES):
        shuffled(f"frames/{time}.tif", frame, time)
    register(source, "out.tif")
    assert_steady(read_frames("out.tif"), np.dstack([FRAMES[0]] * 3), 2)


def test_a_colour_scale_stays_a_palette():
    green = np.uint16(np.outer([0, 257, 0], np.arange(256)))
    register(stack_file("in.tif", FRAMES, photometric="palette", colormap=green), "out.tif")
    with tifffile.TiffFile("out.tif") as file:
        np.testing.assert_array_equal(file.pages.first.colormap, green)
        assert_steady(file.asarray(), FRAMES[0], 2)


@pytest.mark.parametrize("calibrated", [False, True])
def test_the_pixel_size_is_that_of_the_reference(calibrated):
    stack_file("in.tif", FRAMES, imagej=True, resolution=(2, 2), metadata={"unit": "um"})
    finer = np.uint8(filmed(SCENE, similarity(np.array([6, 5]), zoom=0.8), SIZE)[..., 0])
    facts = {"PhysicalSizeX": 400, "PhysicalSizeY": 400, "PhysicalSizeXUnit": "nm"}
    stack_file("reference.tif", finer, ome=calibrated, metadata=facts if calibrated else None)
    register("in.tif", "out.tif", reference="reference.tif", motion="similarity")
    with tifffile.TiffFile("out.tif") as file:
        assert file.imagej_metadata["unit"] == "um"
        wanted = pytest.approx((2.5, 2.5), abs=1e-6 if calibrated else 0.01)
        assert file.pages.first.resolution == wanted


def test_each_ome_series_keeps_its_own_calibration():
    with tifffile.TiffWriter("in.ome.tif") as file:
        for size, stain in (0.65, "DAPI"), (0.16, "Cy5"):
            facts = {"axes": "TYX", "PhysicalSizeX": size, "Channel": {"Name": [stain]}}
            facts["Plane"] = {"DeltaT": [0, size, 2 * size]}
            file.write(FRAMES, photometric="minisblack", metadata=facts)
    register("in.ome.tif", "out.tif")
    with tifffile.TiffFile("out.tif") as file:
        images = [each["Pixels"] for each in tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]]
    found = [(x["PhysicalSizeX"], x["Channel"]["Name"], x["Plane"][1]["DeltaT"]) for x in images]
    assert found == [(0.65, "DAPI", 0.65), (0.16, "Cy5", 0.16)]


def test_georeferencing_follows_a_crop_and_its_loss_gets_a_warning(caplog):
    keys = (1, 1, 0, 1, 3072, 0, 1, 32633)
    tags = [(33550, "d", 3, (10, 20, 0)), (33922, "d", 6, (0, 0, 0, 5000, 9000, 0))]
    stack_file("in.tif", FRAMES, extratags=[*tags, (34735, "H", 8, keys)])
    left, top, _, _ = register("in.tif", "out.tif", crop=True)["area"]
    with tifffile.TiffFile("out.tif") as file:
        kept = file.pages.first.tags
        assert left and top and kept.valueof(34735) == keys
        assert kept.valueof(33922) == (0, 0, 0, 5000 + 10 * left, 9000 - 20 * top, 0)
    register("in.tif", "out.tif", reference=FRAMES[1])
    assert "not georeferenced" in caplog.text


@pytest.mark.parametrize(("low", "high", "no_data"), [(1, 200, 0), (254, 20, 255)])
def test_ringing_does_not_turn_valid_pixels_into_no_data(low, high, no_data):
    step = np.full((12, 12, 1), low, np.uint8)
    step[:, 6:] = high
    moved = warp_image(step, similarity(np.array([0.4, 0])), (12, 12), no_data)
    assert no_data not in moved


@pytest.mark.parametrize("form", ["gray10le", "gray12le", "gbrp12le"])
def test_a_video_keeps_its_ten_or_twelve_bit_values(form):
    frames = 3 * np.uint16(FRAMES) + 1
    frames = frames if "gray" in form else np.stack([frames] * 3, -1)
    with av.open("in.mkv", "w") as file:
        stream = file.add_stream("ffv1", 20, height=SIZE[0], width=SIZE[1], pix_fmt=form)
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, form)))
        file.mux(stream.encode())
    register("in.mkv", "out.tif")
    np.testing.assert_array_equal(tifffile.imread("out.tif")[0], frames[0])
