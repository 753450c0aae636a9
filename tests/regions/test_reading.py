"""`--objects` and `--tiles` in the data layer."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile

from tests.helpers import save, texture
from tests.regions import scenes
from tests.regions.scenes import BOXES, CLASSES, IDS, OBJECTS, regions
from tf_equivariant import UserError
from tf_equivariant.data.frames import array_frame
from tf_equivariant.data.io import tiff_windows
from tf_equivariant.data.loading import data_settings, open_source
from tf_equivariant.data.regions import finding, source
from tf_equivariant.data.regions.boxes import overlaps
from tf_equivariant.data.regions.canvas import open_canvas
from tf_equivariant.data.regions.detection import label_objects
from tf_equivariant.data.regions.hints import region_hint
from tf_equivariant.data.regions.masks import regions_of

BOX_FORMATS = [scenes.as_coco, scenes.as_voc, scenes.as_yolo, scenes.as_table]


@pytest.fixture(autouse=True)
def _frames():
    scenes.write_frames()


def crops(**settings):
    found = open_source(data_settings(settings.pop("data", "frames"), **settings))
    return [frame.values for frame in found.specimens(np.arange(len(found.catalog)), 100)]


@pytest.mark.parametrize("write", BOX_FORMATS)
def test_every_format_gives_the_same_regions_and_their_classes(write):
    found = regions(objects=write())
    columns = found.catalog.columns()
    assert columns["id"].tolist() == IDS and columns["label"] == CLASSES
    assert found.catalog.regions.boxes.tolist() == BOXES and "area" not in columns
    assert found.catalog.regions.empty == ("empty.png",) and not found.survey.unusable


@pytest.mark.parametrize(
    ("pattern", "convert"),
    [
        ("masks/{}.tif", lambda mask: mask),
        ("frames/{}_cp_masks.png", lambda mask: mask),
        ("out/{}_Object Identities.tif", lambda mask: np.float32(mask)),
        ("out/{}_Simple Segmentation.png", lambda mask: np.uint8(2 - (mask > 0))),
        ("out/{}_mask.png", lambda mask: np.uint8(np.dstack([mask // 3, mask > 0, 0 * mask]))),
        ("out/{}.jpg", lambda mask: np.uint8(255 * (mask > 0))),
    ],
)
def test_masks_give_boxes_and_areas(pattern, convert):
    catalog = regions(objects=scenes.as_masks(pattern, convert)).catalog
    assert catalog.ids.tolist() == IDS and catalog.regions.empty == ("empty.png",)
    assert sorted(catalog.regions.boxes.tolist()) == sorted(BOXES) and catalog.labels is None
    assert (catalog.regions.areas == catalog.regions.boxes[:, 2:].prod(1)).all()


@pytest.mark.parametrize("write", BOX_FORMATS)
def test_what_is_amiss_is_named_and_the_other_boxes_keep_their_numbers(write):
    boxes = [(200, 5, 9, 9), (5, 5, 0, 4), (110, 80, 30, 30), (5, 7, 12, 10)]
    objects = write({"a.png": [("red", box) for box in boxes], "gone.png": [("red", boxes[3])]})
    found = regions(objects=objects)
    assert found.catalog.ids.tolist() == ["a.png#2", "a.png#3"]
    assert found.catalog.regions.boxes.tolist() == [[110, 80, 10, 10], [5, 7, 12, 10]]
    *_, absent, outside, flat = found.survey.unusable.values()
    assert "not among the images" in absent and "outside the frame" in outside and "no area" in flat
    assert "cut 1 of the boxes" in found.survey.notes[-1]
    with pytest.raises(UserError, match="cannot read 3 items"):
        regions(objects=objects, strict=True)


def test_a_frame_whose_mask_has_another_size_is_skipped_and_is_not_empty():
    scenes.as_masks()
    save("masks/a.tif", np.ones((9, 9), np.uint8))
    found = regions(objects="masks")
    assert "an image of 9×9, and the frame has 120×90" in found.survey.unusable["a.png"]
    assert found.catalog.regions.empty == ("empty.png",) and len(found) == 2


@pytest.mark.parametrize(
    ("frames", "data", "wanted"),
    [
        ({"a.png": "a", "sub/a.png": "sub/a"}, ".", ["a.png#0", "sub/a.png#0"]),
        (
            {"val/a.png": "val/a", "val/b.png": "train/b", "train/a.png": "train/a"},
            "val",
            ["a.png#0"],
        ),
        ({"day2/a.png": "day2/a", "day2/b.png": "day1/b"}, "day2", ["a.png#0"]),
        (
            {"10%FB.png": "10%FB", "b.ome.tif": "b.ome", "c.png": "1a2b3c4d-c"},
            ".",
            ["10%FB.png#0", "b.ome.tif#0", "c.png#0"],
        ),
    ],
)
def test_an_annotation_goes_to_the_frame_that_shares_most_of_its_path(frames, data, wanted):
    scenes.write("labels/README.roboflow.txt", "Exported.")
    for frame, annotation in frames.items():
        save(f"images/{frame}", texture(20, 20))
        scenes.write(f"labels/{annotation}.txt", "0 0.5 0.5 0.5 0.5")
    assert regions(f"images/{data}", objects="labels").catalog.ids.tolist() == wanted


def test_the_frames_of_a_doubtful_annotation_are_not_taken_for_empty():
    shutil.copy("frames/a.png", "frames/sub/a.png")
    for name in "other/a", "empty":
        scenes.write(f"labels/{name}.txt", "0 0.5 0.5 0.2 0.2")
    found = regions(objects="labels")
    assert "could be for a.png or sub/a.png" in found.survey.unusable["other/a.txt"]
    assert found.catalog.regions.empty == ("sub/b 猫.png",)


@pytest.mark.parametrize(
    "rest", ["0.5 0.5 0.5 0.2 0.9 7", "0.5 0.5 0.5 0.2 0.1 0.1 2", "0.25 0.4 0.75 0.4 0.5 0.6"]
)
def test_yolos_tracks_poses_and_polygons_give_their_boxes(rest):
    scenes.write("labels/a.txt", f"0 {rest}")
    assert regions(objects="labels").catalog.regions.boxes.tolist() == [[30, 36, 60, 18]]


def test_two_far_pieces_of_one_class_are_two_objects():
    classes = np.array([0, 1, 2, 1], np.uint8)[scenes.mask_of(OBJECTS["a.png"]) // 300]
    save("masks/a.png", classes)
    assert regions(objects="masks").catalog.regions.boxes.tolist() == BOXES[:3]


def test_tiles_are_judged_on_every_channel_and_on_no_missing_pixel():
    values = np.float32([np.zeros((64, 96)), texture(64, 96)[..., 0] / 255])
    values[:, :, :40] = -9_999
    Path("scene").mkdir()
    tifffile.imwrite("scene/s.tif", values, metadata=None)
    assert regions("scene", tiles=32, no_data=-9_999).catalog.ids.tolist() == [
        f"s.tif#{n}" for n in (1, 2, 4, 5)
    ]


@pytest.mark.parametrize(
    ("settings", "files", "cause"),
    [
        ({"objects": "absent"}, {}, "no such file"),
        ({"objects": "b.json"}, {"b.json": "[]"}, "not a COCO file"),
        ({"objects": "b.csv"}, {"b.csv": "file,x,y\na.png,1,2"}, "needs the columns"),
        ({"objects": "b.csv"}, {"b.csv": "file,x,y,width,height\na.png,1,2,,4"}, "line 2"),
        ({"objects": "d"}, {"d/other.txt": "0 0.5 0.5 0.1 0.1"}, "no annotation of these images"),
        ({"objects": "d"}, {"d/a.xml": "<annotation>"}, "a.xml: it cannot be read"),
        ({"objects": "auto", "tiles": 16}, {}, "not both"),
        ({"tiles": 8}, {}, "the limit is 100"),
        ({"tiles": 32, "box_margin": 0.2}, {}, "give --objects"),
        ({"data": "digits", "tiles": 8}, {}, "image files"),
    ],
)
def test_mistakes_are_refused_with_their_cause(settings, files, cause, monkeypatch):
    monkeypatch.setattr(finding, "MAX_REGIONS", 100)
    for name, text in files.items():
        scenes.write(name, text)
    with pytest.raises(UserError, match=cause):
        regions(**settings)


def test_crops_keep_their_depth_channels_and_relative_size_with_a_margin():
    values = np.random.default_rng(0).integers(4_000, size=(5, 90, 120), dtype=np.uint16)
    tifffile.imwrite("a.tif", values, imagej=True, metadata={"axes": "CYX"})
    objects = scenes.as_table({"a.tif": OBJECTS["a.png"]})
    assert (
        crops(data="a.tif", objects=objects)[1] == values[:, 27:58, 37:74].transpose(1, 2, 0)
    ).all()
    assert regions("a.tif", objects=objects).read(slice(1)).shape[3] == 5
    images = regions(objects=scenes.as_voc()).read(slice(2))
    small, large = (np.ptp(images, axis=3) > 100).sum((1, 2))
    assert large / small == pytest.approx(31 * 25 / 120, rel=0.2)


def test_a_mask_hides_the_neighbours():
    settings = {"objects": scenes.as_masks(), "box_margin": 5}
    for hides in False, True:
        assert (crops(**settings, hide_neighbours=hides)[0][..., 2] == 200).any() != hides
        assert (
            regions(**settings, hide_neighbours=hides).read(slice(1))[..., 0] < 100
        ).any() != hides


def test_a_frame_is_decoded_once_and_again_only_when_it_changes(monkeypatch):
    def noted(path, *rest):
        opened.append(path.name)
        return open_canvas(path, *rest)

    opened, objects = [], scenes.as_voc()
    image = regions(objects=objects).format.at_size(20, 20)
    monkeypatch.setattr(source, "open_canvas", noted)
    for wanted in ["a.png", "b 猫.png"], []:
        opened.clear()
        open_source(data_settings("frames", objects=objects)).load(np.arange(5), image)
        assert sorted(opened) == wanted
    shutil.copy("frames/empty.png", "frames/a.png")
    changed = open_source(data_settings("frames", objects=objects)).load(np.arange(5), image)
    assert opened == ["a.png"] and changed.read(slice(1)).min() == 230


def test_the_frames_of_a_stack_take_the_pages_of_its_mask():
    masks = np.stack([*map(scenes.mask_of, OBJECTS.values())])
    Path("masks").mkdir()
    for path in "movie.tif", "masks/movie.tif":
        tifffile.imwrite(path, masks, imagej=True, metadata={"axes": "TYX"})
    columns = regions("movie.tif", objects="masks").catalog.columns()
    assert columns["id"][-1] == "movie.tif#2#1" and columns["file"][-1] == "movie.tif#2"


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_tiles_cover_a_frame_by_rows_and_leave_out_the_empty(dtype):
    values = texture(64, 100)[..., 0].astype(dtype)
    values[:32, 32:64] = 240 + np.random.default_rng(0).integers(2, size=(32, 32))
    save("slide/s.png", values)
    catalog = regions("slide", tiles=32).catalog
    assert catalog.ids.tolist() == [f"s.png#{n}" for n in (0, 2, 3, 4, 5, 6, 7)]
    assert catalog.regions.boxes[1:4].tolist() == [
        [64, 0, 32, 32],
        [68, 0, 32, 32],
        [0, 32, 32, 32],
    ]


@pytest.mark.parametrize(
    "form",
    [
        {"tile": (32, 48), "compression": "zlib", "photometric": "rgb"},
        {"tile": (32, 32), "compression": "jpeg", "photometric": "rgb"},
        {"rowsperstrip": 7, "photometric": "rgb", "planarconfig": "separate"},
        {"tile": (16, 16), "ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}},
    ],
)
def test_a_window_of_a_large_tiff_is_that_part_of_the_whole(form, monkeypatch):
    values = texture(100, 130)
    is_planar = "planarconfig" in form or "ome" in form
    tifffile.imwrite(
        path := Path("s.tif"), values.transpose(2, 0, 1) if is_planar else values, **form
    )
    whole = open_canvas(path)
    monkeypatch.setattr(tiff_windows, "_LEAST_PIXELS", 0)
    assert tiff_windows.TiffWindows.open(path).size == (130, 100)
    for box in np.array([[0, 0, 130, 100], [31, 30, 40, 35], [129, 99, 1, 1]]):
        found, wanted = open_canvas(path).crop(box), whole.crop(box)
        assert (found.values == wanted.values).all() and found.is_picture == wanted.is_picture


@pytest.mark.parametrize("contrast", [-40, 3_000])
@pytest.mark.parametrize("seed", range(2))
def test_auto_finds_dark_or_bright_objects_under_uneven_light(contrast, seed):
    random, (y, x) = np.random.default_rng(seed), np.indices((300, 400))
    centres = np.array([(cx, cy) for cy in (50, 150, 250) for cx in (50, 150, 250, 350)])
    radii = random.integers(6, 30, len(centres))
    discs = sum(np.hypot(x - cx, y - cy) < r for (cx, cy), r in zip(centres, radii, strict=True))
    light = 120 + 0.2 * x - 0.001 * (y - 100) ** 2
    scale, dtype = (1, np.uint8) if contrast < 0 else (50, np.uint16)
    background = scale * (light + random.normal(0, 3, x.shape))
    found = regions_of(label_objects(array_frame(dtype(background + contrast * discs)[..., None])))
    wanted = np.column_stack([centres - radii[:, None], 2 * radii, 2 * radii])
    assert len(found.boxes) == 12 and overlaps(found.boxes[:, None], wanted).max(0).min() > 0.55
    for empty in background, light * scale, np.full(x.shape, 7):
        assert not label_objects(array_frame(dtype(empty)[..., None])).any()


@pytest.mark.parametrize("write", [*BOX_FORMATS, scenes.as_masks])
def test_annotations_beside_the_images_are_pointed_out(write):
    assert region_hint(open_source(data_settings("frames"))) is None
    objects = write()
    assert region_hint(open_source(data_settings("frames"))).endswith(f"--objects {objects}")
    assert region_hint(open_source(data_settings("frames", objects="whole"))) is None


def test_frames_of_many_objects_are_pointed_out_and_photographs_are_not():
    save("seeds/a.png", np.tile(np.pad(np.full((20, 20), 200, np.uint8), 30), (4, 4)))
    assert "about 16 objects each" in region_hint(open_source(data_settings("seeds")))
    save("photos/x.png", texture(300, 300))
    assert region_hint(open_source(data_settings("photos"))) is None
