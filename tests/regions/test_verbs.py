"""From frames to counts, through the verbs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from playwright.sync_api import expect

from tests.application.serving import Client, served
from tests.helpers import cli, read_csv, refusal, result, save, tiny
from tests.regions import scenes
from tests.regions.scenes import BOXES, CLASSES, IDS, OBJECTS
from tests.report.browsing import chromium, label
from tests.tiny_pretrained import write_dinov2
from tf_equivariant import (
    UserError,
    audit,
    classify,
    cluster,
    count,
    duplicates,
    embed,
    predict,
    suggest,
    upright,
)
from tf_equivariant.features.files import read_features
from tf_equivariant.features.source_images import Pixels
from tf_equivariant.features.tables import with_labels
from tf_equivariant.training.trainer import train

GIVEN = {IDS[0]: "red", IDS[1]: "blue"}
HEADINGS = ["file", "x", "y", "width", "height"]


@pytest.fixture(autouse=True)
def _embedded(export):
    embed(export, scenes.write_frames(), "f.npz", objects=scenes.as_voc())


def boxes_of(rows):
    return [[int(row[heading]) for heading in HEADINGS[1:]] for row in rows]


def test_every_table_has_each_regions_file_and_box(export):
    cluster("f.npz", "out", 2)
    classify("f.npz", "classified.csv", labels=GIVEN)
    suggest("f.npz", "suggested.csv", labels=GIVEN)
    audit("f.npz", "audited.csv")
    embed(export, "frames", "embedded.csv", objects="voc")
    result("assign", "out", "f.npz", "--out", "assigned.csv")
    for name in "out/clusters", "classified", "suggested", "audited", "embedded", "assigned":
        rows = read_csv(f"{name}.csv")
        assert boxes_of(rows) == [BOXES[IDS.index(row["id"])] for row in rows], name
        assert all(row["id"].startswith(f"{row['file']}#") for row in rows)


@pytest.mark.parametrize("name", ["g.csv", "g.parquet"])
def test_a_table_of_features_passes_on_its_regions(export, name):
    embed(export, "frames", name, objects="auto")
    wanted, found = scenes.regions(objects="auto").catalog, read_features(name).catalog
    np.testing.assert_equal(found.regions.arrays(), wanted.regions.arrays())
    cluster("f.npz", "other", 2)
    assert "only NAME.npz does" in refusal("assign", "other", name, "--out", "a.csv")
    # Without the list of frames, only the frames that hold nothing are lost.
    Path("g.frames.json").unlink()
    cluster(name, "out", 2, data="frames")
    assert boxes_of(read_csv("out/clusters.csv")) == wanted.regions.boxes.tolist()
    assert Client().get("/thumbnails/0").status_code == 200
    shape = Pixels(read_features(name), "frames").intensities(1).shape
    assert shape[:2] == tuple(wanted.regions.boxes[1, :1:-1])


def test_a_table_of_features_finds_the_regions_of_a_stack(export):
    stack = np.random.default_rng(0).integers(256, size=(6, 20, 40), dtype=np.uint8)
    save("stacks/still.png", stack[0])
    tifffile.imwrite("stacks/m.tif", stack, imagej=True, metadata={"axes": "TYX"})
    embed(export, "stacks", "g.csv", frames="each", tiles=20)
    pixels = Pixels(read_features("g.csv"), "stacks")
    assert (pixels.intensities(5)[..., 0] == stack[2, :, 20:]).all()
    assert (pixels.intensities(13)[..., 0] == stack[0, :, 20:]).all()


def test_a_table_of_features_names_a_spoilt_box_and_may_have_another_programs_columns():
    scenes.write("t.csv", "id,file,x,y,width,height,f0\na.png#0,a.png,1,,3,4,0.5")
    assert "a number in each row of x, y" in refusal("suggest", "t.csv", "--out", "s.csv")
    scenes.write("t.csv", "id,file,x,y,width,height,f0\na.png#0,a.png,1,2,3,4,1\nTotal,,1,2,3,4,1")
    assert "'Total' is not FILE#N" in refusal("suggest", "t.csv", "--out", "s.csv")
    scenes.write("t.csv", "id,file,x,y,width,height,f1,f0\n7,a.png,1,,3,4,1,0")
    features = read_features("t.csv")
    assert features.catalog.regions is None and features.values.tolist() == [[0, 1]]


def test_duplicates_of_regions_have_their_boxes(export):
    texture = np.random.default_rng(0).integers(256, size=(40, 80, 3), dtype=np.uint8)
    save("surface/s.png", np.hstack([texture, texture[:, 40:]]))
    embed(export, "surface", "g.npz", tiles=40)
    duplicates("g.npz", "d.csv")
    assert boxes_of(read_csv("d.csv")) == [[40, 0, 40, 40], [80, 0, 40, 40]]
    save("other/t.png", texture[:, :40])
    duplicates("g.npz", "d.csv", against=embed(export, "other"))
    assert boxes_of(read_csv("d.csv")) == [[0, 0, 40, 40]]
    duplicates(embed(export, "other", tiles=40), "d.csv")
    assert read_csv("d.csv") == []


def test_tiles_that_overlap_are_no_copies_and_a_blank_frame_is_named(export):
    texture = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16), dtype=np.uint8))
    save("surface/s.png", np.asarray(texture.resize((129, 128), Image.Resampling.BICUBIC)))
    save("surface/dark.png", np.zeros((128, 128), np.uint8))
    said = cli("embed", export, "--data", "surface", "--tiles", 128, "--out", "g.npz")[2]
    assert "1 frame is blank, such as dark.png" in said
    assert duplicates("g.npz")["groups"] == []


def test_search_takes_a_regions_id_or_a_crop_and_gives_boxes(export):
    save("crop.png", np.asarray(Image.open("frames/a.png"))[27:58, 37:74])
    found = result("search", "f.npz", export, IDS[1], "crop.png", "--sheet", "s.png")["results"]
    for best in (each["neighbours"][0] for each in found):
        assert (best["id"], best["file"], boxes_of([best])) == (IDS[1], "a.png", [BOXES[1]])
    sheet = np.asarray(Image.open("s.png"))
    assert (sheet[50, 50] == scenes.COLOURS["blue"]).all()
    assert "no region a.png#9" in refusal("search", "f.npz", export, "a.png#9")


def test_upright_gives_a_regions_box_and_its_centre_in_the_frame(trained):
    upright(trained("posefree") / "export", "frames", "up", objects="voc")
    rows = read_csv("up/poses.csv")
    assert boxes_of(rows) == BOXES and rows[1]["file"] == "a.png"
    for row, (x, y, width, height) in zip(rows, BOXES, strict=True):
        assert x < float(row["centre_x"]) < x + width and y < float(row["centre_y"]) < y + height
        assert Path("up", row["picture"]).is_file()


def test_summaries_count_regions():
    assert "5 regions in 2 clusters" in cli("cluster", "f.npz", "--out", "out", "--clusters", 2)[1]
    assert "Wrote 5 regions" in cli("suggest", "f.npz", "--labels", "none", "--out", "s.csv")[1]


def test_a_label_stays_one_given_in_bulk_when_its_region_gets_another_number(export):
    cluster("f.npz", "out", 2)
    Client().label([IDS[1]], "blue", "accepted")
    embed(
        export, "frames", "g.npz", objects=scenes.as_voc(OBJECTS | {"a.png": OBJECTS["a.png"][1:]})
    )
    catalog = with_labels("g.npz", "out/labels.csv").catalog
    assert catalog.in_bulk.tolist() == [True, False, False, False]


def test_a_feature_file_and_its_shards_find_their_crops_without_the_annotations(export):
    for number in 1, 2:
        embed(export, "frames", f"{number}.npz", objects="voc", shard=f"{number}/2")
    shutil.rmtree("voc")
    for files in "f.npz", ["2.npz", "1.npz"]:
        features = read_features(files)
        assert features.catalog.regions.empty == ("empty.png",)
        assert Pixels(features).intensities(1).shape == (31, 37, 3)


def test_counts_by_frame_and_by_a_column_have_zeros_and_a_plot():
    classify("f.npz", "p.csv", labels=GIVEN)
    assert result("count", "p.csv", "--out", "c.csv")["totals"] == {"red": 3, "blue": 2}
    wanted = [["a.png", "1", "2"], ["empty.png", "0", "0"], ["sub/b 猫.png", "1", "1"]]
    assert [[*row.values()] for row in read_csv("c.csv")] == wanted and Image.open("c.png").width
    scenes.write("m.csv", "image,Well\na,A10\nb 猫,A10\nempty,A2")
    by_well = {"A2": {"blue": 0, "red": 0}, "A10": {"blue": 2, "red": 3}}
    assert [*count("p.csv", by="well", metadata="m.csv")["counts"].items()] == [*by_well.items()]
    # Without its list of frames, a table takes them from the metadata.
    Path("p.frames.json").unlink()
    assert count("p.csv", by="well", metadata="m.csv")["counts"] == by_well
    assert "are not counted" in cli("count", "p.csv", "--out", "c.csv")[2]


def test_count_keeps_labels_as_text_and_refuses_what_it_would_miscount():
    scenes.write(
        "t.csv", "id,cluster,label\na.png#0,1,=猫\na.png#1,2,\nb.png#0,,NA\nb.png#1,1,file"
    )
    count("t.csv", "c.csv")
    assert (
        Path("c.csv").read_text("utf-8-sig").split("\n")[0] == "file,'=猫,cluster 2,file,unlabelled"
    )
    for text, cause in {
        "id,label\na#0,x\na#0,y": "2 rows for",
        "id,note\na#0,x": "--label-column",
    }.items():
        scenes.write("t.csv", text)
        assert cause in refusal("count", "t.csv", "--out", "c.csv")
    assert "give --metadata" in refusal(
        "count", "c.csv", "--out", "d.csv", "--by", "well", "--label-column", "unlabelled"
    )


def test_labelled_regions_go_to_coco_and_come_back():
    classify("f.npz", "p.csv", labels=GIVEN)
    assert result("coco", "p.csv", "--out", "out.json")["annotations"] == 5
    scored = ["score" in each for each in json.loads(Path("out.json").read_text())["annotations"]]
    assert scored == [False, False, True, True, True]
    catalog = scenes.regions(objects="out.json").catalog
    assert catalog.regions.boxes.tolist() == BOXES and catalog.columns()["label"] == CLASSES
    assert "empty.png" in Path("out.json").read_text()


def test_suggest_can_ignore_the_boxes_classes_and_one_class_for_all_is_none():
    assert "--labels none" in refusal("suggest", "f.npz", "--out", "s.csv")
    assert result("suggest", "f.npz", "--labels", "none", "--out", "s.csv")["suggested"] == 5
    cells = {name: [("cell", box) for _, box in each] for name, each in OBJECTS.items()}
    assert scenes.regions(objects=scenes.as_voc(cells)).catalog.labels is None


def test_sort_writes_crops_and_nothing_else_does():
    classify("f.npz", "p.csv", labels=GIVEN)
    assert len([*Path().rglob("*.png")]) == len(OBJECTS)
    for written in 5, 0:
        assert result("sort", "p.csv", "--data", "frames", "--out", "s")["written"] == written
    assert (
        np.asarray(Image.open("s/blue/a.png#1.png")) == np.full((25, 31, 3), (30, 30, 200))
    ).all()


def test_labels_follow_their_boxes_when_the_numbers_change(export):
    classify("f.npz", "p.csv", labels=GIVEN)
    cluster("f.npz", "out", 2, labels="p.csv")
    embed(
        export, "frames", "g.npz", objects=scenes.as_voc(OBJECTS | {"a.png": OBJECTS["a.png"][1:]})
    )
    with pytest.raises(UserError, match="2 labelled regions of out would change"):
        cluster("g.npz", "out", 2)
    cluster("g.npz", "new", 2, labels="p.csv")
    assert [(x["id"], x["label"]) for x in read_csv("new/given-labels.csv")] == [(IDS[0], "blue")]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"objects": "auto"}, {"tiles": 40}, {"objects": "voc"}])
def test_predict_finds_regions_as_the_model_was_trained_to(settings):
    train(tiny("aeae", Path(), data="frames", image_size=(12, 12), **settings))
    again = {"objects": "voc"} if settings == {"objects": "voc"} else {}
    embed("export", "frames", "g.npz", **again)
    ids = read_features("g.npz").catalog.ids
    classify("g.npz", labels={ids[0]: "x", ids[1]: "y"}, export_dir="classifier")
    predict("classifier", "frames", "p.csv", **again)
    assert boxes_of(read_csv("p.csv")) == scenes.regions(**settings).catalog.regions.boxes.tolist()
    assert count("p.csv")["counts"]["empty.png"] == {"x": 0, "y": 0}
    if again:
        assert "give --objects" in refusal(
            "predict", "classifier", "--data", "frames", "--out", "q.csv"
        )
        assert predict("classifier", "frames", objects="whole")["id"].tolist() == [*OBJECTS]


@pytest.mark.slow
def test_a_classifier_cuts_as_its_features_were_cut_and_counts_a_blank_plate(export):
    embed(export, "frames", "g.npz", objects="auto")
    ids = read_features("g.npz").catalog.ids
    classify("g.npz", labels={ids[0]: "x", ids[1]: "y"}, export_dir="classifier")
    assert predict("classifier", "frames")["id"].tolist() == ids.tolist()
    assert predict("classifier", "frames/empty.png", "p.csv")["images"] == 0
    assert count("p.csv", "c.csv")["rows"] == 1 and read_csv("c.csv") == [{"file": "empty.png"}]


def test_the_last_region_of_a_frame_does_not_lose_its_label_unnoticed(export):
    cluster("f.npz", "out", 2, labels={IDS[2]: "last"})
    embed(
        export, "frames", "g.npz", objects=scenes.as_voc(OBJECTS | {"a.png": OBJECTS["a.png"][1:]})
    )
    with pytest.raises(UserError, match="1 labelled region of out"):
        cluster("g.npz", "out", 2)


def test_a_row_of_metadata_holds_for_the_regions_of_every_frame_of_a_stack():
    scenes.write("t.csv", "id,label\nm.tif#0#0,a\nm.tif#0#1,a\nm.tif#1#0,a")
    scenes.write("m.csv", "file,well\nm.tif,B3")
    assert count("t.csv", by="well", metadata="m.csv")["counts"] == {"B3": {"a": 3}}


@pytest.mark.slow
def test_explore_trains_on_objects_and_gives_tiles_to_the_pretrained_encoder():
    encoder = write_dinov2(Path("encoder"))
    found = result("explore", "frames", "--tiles", 30, "--pretrained", encoder, "--out", "tiled")
    assert (
        "No training" in found["schedule"]
        and {*HEADINGS} < read_csv("tiled/clusters.csv")[0].keys()
    )
    words = "explore", "frames", "--minutes", 0.01, "--pretrained", "none", "--method", "aeae"
    for objects in "voc", Path("voc").resolve():
        assert result(*words, "--objects", objects, "--clusters", 2)["images"] == len(IDS)
    assert boxes_of(read_csv("explored/clusters.csv")) == BOXES


@pytest.mark.slow
def test_inspect_names_the_flag_and_then_draws_the_boxes():
    assert "give --objects voc" in cli("inspect", "frames", "--method", "aeae")[2]
    found = result("inspect", "frames", "--method", "aeae", "--objects", "voc")
    assert found["regions"] == {"frames": 3, "empty": 1, "most": 3}
    assert (np.asarray(Image.open("inspect.png")) == (255, 0, 110)).all(2).any()


@pytest.fixture
def browser():
    yield from chromium()


@pytest.mark.slow
def test_the_page_shows_a_region_in_its_frame_where_its_neighbours_can_be_labelled(browser):
    cluster("f.npz", "out", 2)
    with served("--no-browser", "--port", 0) as server:
        (page := browser.new_page()).goto(server.url)
        page.fill("#search", "a.png#1")
        page.locator(".tile").dblclick()
        expect(page.locator(".surroundings div")).to_have_count(3)
        frame, chosen = (
            page.locator(f".surroundings {x}").bounding_box() for x in ("img", ".chosen")
        )
        assert (chosen["x"] - frame["x"]) / frame["width"] == pytest.approx(40 / 120, abs=0.01)
        page.locator(".surroundings [data-row='2']").click()
        label(page, "seen")
        expect(page.locator("#status")).to_contain_text("Labelled a.png#2")
    (row,) = read_csv("out/labels.csv")
    assert row["id"] == IDS[2] and boxes_of([row]) == [BOXES[2]]
    assert result("coco", "out/labels.csv", "--out", "c.json")["images"] == 2
