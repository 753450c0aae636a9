import subprocess
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pytest
import tifffile

from tests.helpers import (
    ROOT,
    cli,
    corner_gap,
    files,
    filmed,
    python,
    read_csv,
    refusal,
    result,
    save,
    texture,
)
from tf_equivariant import UserError, read_frames, register
from tf_equivariant.registration.motions import centre, similarity

SIZE = (56, 72)
SCENE = 100.0 * np.dstack([texture(120, 140, seed)[..., 0] for seed in range(3)])
SHIFTS = np.array([[0, 0], [1.3, -0.6], [2.75, 1.2], [-3.5, 2.4], [0.2, 4.1]])
# [T, H, W, 3]
FRAMES = np.uint16([filmed(SCENE, similarity(each), SIZE).round() for each in SHIFTS])
GREY, INNER = FRAMES[..., 0], np.s_[8:-8, 8:-8]


def shifts(found):
    return np.array([[frame["x"], frame["y"]] for frame in found["frames"]])


def verdicts(found):
    return [frame["confident"] for frame in found["frames"]]


def stack_file(values=GREY, name="in.tif", **options):
    tifffile.imwrite(name, values, **{"photometric": "minisblack", **options})
    return name


def test_an_imagej_stack_keeps_its_form_and_the_table_gives_the_drift():
    facts = {"axes": "TCYX", "unit": "um", "finterval": 2.5, "mode": "composite"}
    stack_file(
        FRAMES[..., :2].transpose(0, 3, 1, 2), imagej=True, resolution=(4, 4), metadata=facts
    )
    words = "register", "in.tif", "--out", "out.tif", "--table", "t.csv"
    assert "Registered 5 of 5 frames" in cli(*words)[1]
    rows = read_csv("t.csv")
    assert [row["id"] for row in rows] == [f"in.tif#{number}" for number in range(5)]
    for names in ("x", "y"), ("m02", "m12"):
        np.testing.assert_allclose([[float(r[n]) for n in names] for r in rows], SHIFTS, atol=0.01)
    with tifffile.TiffFile("out.tif") as file:
        series, kept = file.series[0], file.imagej_metadata
        assert (series.axes, series.shape, series.dtype) == ("TCYX", (5, 2, *SIZE), "uint16")
        assert file.pages.first.resolution == (4, 4)
        assert (kept["unit"], kept["finterval"], kept["mode"]) == ("um", 2.5, "composite")
    for frame in read_frames("out.tif"):
        np.testing.assert_allclose(
            frame[INNER], FRAMES[0][INNER][..., :2], atol=100
        )  # one level of the scene
    assert Path("t.png").is_file() and cli(*words)[0] == 0


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (np.float32(GREY) / 1e9, {"compression": "zlib"}),
        (np.int16(GREY) - 20_000, {"byteorder": ">", "bigtiff": True}),
        (np.uint8(FRAMES // 100), {"photometric": "rgb"}),
        (FRAMES.transpose(0, 3, 1, 2), {"photometric": "rgb", "planarconfig": "separate"}),
        (FRAMES[..., :2], {}),
        (FRAMES[..., :2], {"planarconfig": "contig"}),
        (FRAMES.transpose(0, 3, 1, 2), {}),
        (FRAMES.transpose(3, 0, 1, 2), {"ome": True, "metadata": {"axes": "CTYX"}}),
        (GREY, {"imagej": True, "metadata": {"axes": "ZYX"}}),
        (GREY, {"metadata": None}),
    ],
)
def test_every_layout_comes_out_as_it_went_in(values, options):
    found = register(stack_file(values, **options), "out.tif")
    np.testing.assert_allclose(shifts(found), SHIFTS, atol=0.02)
    written, frames = tifffile.imread("out.tif"), np.float64(read_frames("out.tif"))
    assert (written.shape, written.dtype) == (values.shape, values.dtype)
    first = read_frames("in.tif")[0]
    np.testing.assert_array_equal(frames[0], first)
    np.testing.assert_allclose(frames[3][INNER], first[INNER], atol=0.015 * np.ptp(first))


def test_slices_move_together_and_positions_apart():
    volumes = FRAMES.transpose(0, 3, 1, 2)
    facts = {"axes": "TZYX", "PhysicalSizeX": 0.3, "PhysicalSizeY": 0.3, "PhysicalSizeZ": 2.0}
    with tifffile.TiffWriter("in.ome.tif") as file:
        for each in volumes, volumes[::-1]:
            file.write(each, photometric="minisblack", metadata=facts)
    found = register("in.ome.tif", "out.tif")
    wanted = np.concatenate([SHIFTS, SHIFTS[::-1] - SHIFTS[-1]]).repeat(3, 0)
    np.testing.assert_allclose(shifts(found), wanted, atol=0.01)
    with tifffile.TiffFile("out.tif") as file:
        assert [(each.axes, each.shape) for each in file.series] == [("TZYX", volumes.shape)] * 2
        assert file.ome_metadata.count('PhysicalSizeX="0.3"') == 2


@pytest.mark.parametrize("reference", ["first", "previous", "mean"])
def test_frames_that_fail_are_marked_and_spoil_no_others(reference):
    noise = np.random.default_rng(0).poisson(100, SIZE)
    frames = np.uint16([noise, *GREY[:2], 0 * noise, GREY[2], FRAMES[0, ..., 1], *GREY[3:]])
    found = register(frames, reference=reference, plot="drift.png")
    assert verdicts(found) == [False, True, True, False, True, False, True, True]
    wanted = SHIFTS - (SHIFTS.mean(0) if reference == "mean" else 0)
    np.testing.assert_allclose(shifts(found)[verdicts(found)], wanted, atol=0.03)
    np.testing.assert_array_equal(shifts(found)[3], shifts(found)[2])
    assert (found["registered"].shape, found["registered"].dtype) == (frames.shape, "uint16")


def test_previous_follows_a_scene_out_of_the_first_frame():
    scene = texture(90, 300)[..., :1]
    steps = np.arange(9)[:, None] * [14.3, 0.4]
    frames = np.array([filmed(scene, similarity(each), SIZE) for each in steps])
    assert not verdicts(register(frames))[-1]
    np.testing.assert_allclose(shifts(register(frames, reference="previous")), steps, atol=0.05)


def test_rigid_motion_is_reported_at_the_centre():
    to, back = similarity(centre(SIZE)), similarity(-centre(SIZE))
    true = [to @ similarity(shift, 9 * number) @ back for number, shift in enumerate(SHIFTS)]
    found = register(np.array([filmed(SCENE, each, SIZE) for each in true]), motion="rigid")
    np.testing.assert_allclose(shifts(found), SHIFTS, atol=0.02)
    for number, frame in enumerate(found["frames"]):
        assert frame["angle"] == pytest.approx(9 * number, abs=0.03)
        assert corner_gap(frame["matrix"], true[number], SIZE) < 0.03


def test_one_channel_can_lead_and_a_file_can_be_the_reference():
    frames = np.stack([GREY, FRAMES[::-1, ..., 1]], -1)
    np.testing.assert_allclose(
        shifts(register(frames, channel=1)), SHIFTS[::-1] - SHIFTS[-1], atol=0.01
    )
    reference = save("reference.png", np.uint8(GREY[1, 4:, :-6] // 100))
    found = register(frames, reference=reference, channel=0)
    np.testing.assert_allclose(shifts(found), SHIFTS - SHIFTS[1] - [0, 4], atol=0.02)
    assert found["registered"].shape == (5, 52, 66, 2)


def test_a_crop_is_the_largest_box_with_no_fill():
    found = result("register", stack_file(), "--out", "out.tif", "--crop")
    assert found["area"] == [3, 5, 65, 50]
    cut = read_frames("out.tif")[..., 0]
    np.testing.assert_array_equal(cut[0], GREY[0, 5:55, 3:68])
    assert cut.min() > 0.9 * GREY.min()


def test_pixels_without_data_stay_so():
    frames = np.float32(GREY)
    frames[:, 20:24, 30:34] = -9999
    found = register(stack_file(frames, extratags=[(42113, "s", 0, "-9999", True)]), "out.tif")
    np.testing.assert_allclose(shifts(found), SHIFTS, atol=0.02)
    with tifffile.TiffFile("out.tif") as file:
        moved = file.asarray()[3]
        assert file.pages.first.nodata == moved[0, 0] == moved[24, 28] == -9999
    assert moved[moved != -9999].min() > 0.9 * GREY.min()


def test_a_folder_is_read_in_counting_order_past_files_that_do_not_fit():
    for number, frame in zip([1, 2, 9, 10, 11], GREY, strict=True):
        save(f"frames/t{number}.png", frame)
    Path("frames/t0.png").write_bytes(b"")
    save("frames/t3.png", texture(*SIZE))
    status, out, err = cli("register", "frames", "--out", "out.tif", "--table", "t.csv")
    assert not status and "t0.png, t3.png" in out and "t3.png is left black" in err
    rows = [row for row in read_csv("t.csv") if row["confident"] == "1"]
    assert [row["id"] for row in rows] == [f"t{number}.png" for number in (1, 2, 9, 10, 11)]
    np.testing.assert_allclose([float(row["x"]) for row in rows], SHIFTS[:, 0], atol=0.01)
    np.testing.assert_array_equal(tifffile.imread("out.tif")[:2], [0 * GREY[0], GREY[0]])


def test_a_video_keeps_its_rate():
    with av.open("in.mkv", "w") as file:
        stream = file.add_stream("ffv1", 20, height=SIZE[0], width=SIZE[1], pix_fmt="gray16le")
        for frame in GREY:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray16le")))
        file.mux(stream.encode())
    np.testing.assert_allclose(shifts(register("in.mkv", "out.tif")), SHIFTS, atol=0.01)
    with tifffile.TiffFile("out.tif") as file:
        assert file.imagej_metadata["finterval"] == 0.05
        np.testing.assert_array_equal(file.asarray()[0], GREY[0])
    Path("bad.mp4").write_text("not a video")
    assert "cannot read bad.mp4" in refusal("register", "bad.mp4")


@pytest.mark.parametrize("reference", ["first", "mean"])
def test_memory_does_not_hold_the_frames(reference):
    frame, peaks = np.float64(texture(128, 128)[..., 0]), []
    for count in 5, 25:
        stack_file(np.array([frame] * count))
        tracemalloc.start()
        register("in.tif", "out.tif", reference=reference)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 2 * frame.nbytes


def test_tensorflow_is_not_started():
    program = "from tf_equivariant import register; import sys; register('in.tif', 'out.tif');"
    program += "sys.exit('tensorflow' in sys.modules)"
    stack_file()
    subprocess.run(python("-c", program), check=True, env={"PYTHONPATH": str(ROOT)})


def test_mistakes_are_named_and_nothing_is_lost():
    stack_file(), save("one.png", GREY[0]), save("mine.png", GREY[0]), Path("empty").mkdir()
    before = files(".")
    for message, *words in [
        ("one of the inputs", "in.tif", "--out", "./in.tif"),
        ("must end in .tif", "in.tif", "--out", "out.png"),
        ("mine.png does not look like", "in.tif", "--table", "mine.csv"),
        ("choose from translation", "in.tif", "--motion", "elastic"),
        ("first, previous, mean or a file", "in.tif", "--reference", "last"),
        ("a stack of 5 frames", "one.png", "--reference", "in.tif"),
        ("from 0 to 0", "in.tif", "--channel", 1),
        ("only one frame", "one.png"),
        ("no images", "empty"),
        ("cannot read absent.tif", "absent.tif"),
    ]:
        assert message in refusal("register", *words)
    assert files(".") == before
    with pytest.raises(UserError, match="frames must be"):
        register(GREY[0])
