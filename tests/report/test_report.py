"""The report, as a person uses it, in Chromium."""

from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.helpers import blobs, save
from tests.report.browsing import chromium, label, load, offline_page, press, saved, visit
from tf_equivariant import UserError, classify, cluster, embed
from tf_equivariant.data.label_tables import LabelTable
from tf_equivariant.report import offline

NAMES = ["<b>x.png", '"><img src=x onerror=alert(1)>.png', "=1+1.png", "a,'b' & 猫.png"]
NAMES += ["{{ 7 * 7 }}.png", "<!--<script>.png"]
SIZES, COLOURS = [200, 30, 10], [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
KINDS = np.repeat(range(3), SIZES)
IDS = [*(f"{row}.png" for row in range(len(KINDS) - len(NAMES))), *NAMES]
NEXT_FRAME = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


@pytest.fixture(scope="module")
def made(once):
    """A folder with `f.npz`, `photos` of a colour for each cluster, and the report in `out`."""

    def fill(path):
        for name, kind in zip(IDS, KINDS, strict=True):
            save(path / "photos" / name, np.full((8, 8, 3), COLOURS[kind], np.uint8))
        np.savez(path / "f.npz", features=blobs(720)[0][3 * np.arange(240) + KINDS], ids=IDS)
        cluster(path / "f.npz", path / "out", 3, data=path / "photos")

    return once("report", fill)


@pytest.fixture(scope="module")
def browser():
    yield from chromium()


@pytest.fixture
def page(browser, made):
    for page in offline_page(browser):
        visit(page, made / "out")
        yield page


def sizes(page):
    return [int(text) for text in page.locator("#clusters small").all_inner_texts()]


def colour_of(canvas):
    found = canvas.evaluate("c => [...c.getContext('2d').getImageData(4, 4, 1, 1).data]")
    return tuple(255 * round(level / 255) for level in found[:3])


@pytest.mark.slow
def test_named_clusters_survive_a_reload_and_teach_classify(page, made):
    names = ['<i>a</i>, "b"', "=猫", "third"]
    for name in names:
        label(page, name)
    visit(page, made / "out")
    assert page.locator("#clusters bdi").all_inner_texts() == names
    page.locator(".tile").first.click()
    unlabelled = page.inner_text("#id")
    press(page, "Delete")
    assert len(saved(page)) == 239
    found = classify(made / "f.npz", labels="labels.csv")
    assert dict(zip(found["id"], found["label"], strict=True))[unlabelled] == names[0]
    again = cluster(made / "f.npz", "again", 3, labels="labels.csv")
    visit(page, "again")
    assert again["names"] == page.locator("#clusters bdi").all_inner_texts() == names


def test_every_member_is_shown_with_its_picture_and_its_name_as_text(page):
    assert set(page.locator(".tile bdi").all_inner_texts()) == set(IDS[:200])
    press(page, "]", "]")
    assert set(page.locator(".tile bdi").all_inner_texts()) == set(IDS[-10:])
    assert [colour_of(each) for each in page.locator("#clusters canvas").all()] == COLOURS
    page.locator(".tile").first.click()
    assert [colour_of(each) for each in page.locator("#neighbours canvas").all()[:9]] == COLOURS[
        2:
    ] * 9
    press(page, "n")
    expect(page.locator("#size")).to_have_text("17 images, 17 selected")


@pytest.mark.slow
def test_selection_number_keys_and_undo(page):
    tiles = page.locator(".tile")
    tiles.nth(1).click()
    tiles.nth(3).click(modifiers=["Shift"])
    tiles.nth(5).click(modifiers=["Control"])
    label(page, "odd")
    tiles.nth(0).click()
    press(page, "1", "Escape")
    expect(page.locator("#title")).to_have_text("odd?")
    label(page, "usual")
    press(page, "[")
    assert page.locator(".tile bdi").all_inner_texts()[:6] == [*["odd"] * 4, "usual", "odd"]
    for key, count in ("Control+z", 5), ("Control+z", 4), ("Control+Shift+z", 5):
        press(page, key)
        expect(page.locator("#progress")).to_have_text(f"{count} labelled, 4 in bulk")
    label(page, "ODD")
    label(page, "NA")
    assert set(saved(page).values()) == {"odd"}


def test_suggestions_are_labelled_one_after_another(page):
    for name in "ab":
        page.get_by_role("button", name="Suggested").click()
        label(page, name)
    label(page, "c")
    assert page.locator(".tile .label").all_inner_texts() == ["b", "c"]
    assert list(saved(page).values()).count("a") == 1


@pytest.mark.slow
def test_naming_a_cluster_spares_labels_given_one_by_one(page, made):
    press(page, "]", "]", "ArrowRight", *["Shift+ArrowRight"] * 6, "Enter", "x", "Enter")
    for name in "first", "second":
        visit(page, made / "out")
        press(page, "]", "]")
        label(page, name)
        assert list(saved(page).values()).count("x") == 7


@pytest.mark.slow
def test_a_label_goes_to_the_image_on_show_and_never_to_a_whole_queue(page):
    page.locator(".tile").first.click()
    page.locator("#neighbours button").first.click()
    neighbour = page.inner_text("#id")
    label(page, "a")
    press(page, "]", "[", "ArrowRight", "h")
    page.locator("#neighbours button").first.click()
    label(page, "b")
    page.get_by_role("button", name="Suggested").click()
    suggested = page.inner_text("#id")
    label(page, "mistyped")
    press(page, "Control+z")
    label(page, "c")
    press(page, "Escape")
    label(page, "all")
    assert saved(page) == {neighbour: "b", suggested: "c"}


def test_number_keys_keep_their_labels_over_a_rename_and_a_reload(page, made):
    for name in "zebra", "ant":
        label(page, name)
    page.locator("#labels button").first.click()
    press(page, "h")
    label(page, "yak")
    visit(page, made / "out")
    assert page.locator("#labels kbd, #labels bdi").all_inner_texts() == ["1", "yak", "2", "ant"]
    press(page, "]", "]", "ArrowRight", "1")
    assert list(saved(page).values()).count("yak") == 201


def test_a_word_typed_over_the_gallery_becomes_a_label(page):
    page.locator(".tile").first.click()
    chosen = page.inner_text("#id")
    press(page, *"cop", "Escape")
    # Made in the page, so that a busy computer cannot stretch the pauses between them.
    page.evaluate("""() => {
        const events = [..."shr"].map(key => new KeyboardEvent("keydown", {key}));
        for (const event of events) document.dispatchEvent(event);
    }""")
    press(page, *"rimp", "Enter")
    assert saved(page) == {chosen: "shrimp"} and sizes(page) == SIZES
    expect(page.locator("#hideLabelled")).not_to_be_checked()


def test_the_lasso_catches_nothing_beyond_the_edge_of_the_map(page):
    box = page.locator("#map").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(0, box["y"] + box["height"] / 2)
    page.mouse.up()
    page.mouse.move(box["x"] + 1, box["y"] + 1)
    page.keyboard.down("Shift")
    page.mouse.down()
    for corner in (box["x"] - 1, box["y"] + 1), (box["x"] - 1, 700), (0, 700), (0, 0):
        page.mouse.move(*corner)
    page.mouse.up()
    expect(page.locator("#size")).to_have_text("200 images")


@pytest.mark.slow
def test_a_pose_free_model_shows_its_images_upright(page, trained, shapes):
    cluster(embed(trained("posefree") / "export", shapes), "out", 3)
    visit(page, "out")
    plain = page.locator(".tile canvas").first.evaluate("canvas => canvas.toDataURL()")
    press(page, "u")
    upright = page.locator(".tile canvas").first
    assert upright.evaluate("canvas => canvas.toDataURL()") != plain
    assert upright.evaluate("c => c.getContext('2d').getImageData(9, 9, 1, 1).data[3]") == 255
    expect(page.get_by_title("Upright average")).to_have_count(3)


def test_merging_and_splitting(page, made):
    page.locator("#clusters button").nth(1).click()
    page.locator("#clusters button").nth(2).click(modifiers=["Control"])
    press(page, "m")
    assert sizes(page) == [200, 40]
    press(page, "s")
    assert sizes(page) == [200, 30, 10]
    press(page, "ArrowRight", "Shift+ArrowRight", "s")
    visit(page, made / "out")
    assert sizes(page) == [200, 30, 8, 2]


def test_the_lasso_catches_what_it_surrounds_and_the_map_zooms_to_pictures(page):
    box = page.locator("#map").bounding_box()
    places = np.array(page.evaluate("JSON.parse(document.getElementById('data').text).places"))
    middle = [box["x"] + box["width"] / 2, box["y"] + box["height"] / 2]
    points = middle + (places - 0.5) * (min(box["width"], box["height"]) - 48)
    (left, top), (right, bottom) = points[KINDS == 1].min(0) - 3, points[KINDS == 1].max(0) + 3
    page.mouse.move(left, top)
    page.keyboard.down("Shift")
    page.mouse.down()
    for corner in (right, top), (right, bottom), (left, bottom):
        page.mouse.move(*corner)
    page.mouse.up()
    page.keyboard.up("Shift")
    label(page, "caught")
    assert set(saved(page)) == set(IDS[200:230])

    greens = """() => {
        const map = document.getElementById("map");
        const levels = map.getContext("2d").getImageData(0, 0, map.width, map.height).data;
        return levels.some((g, at) => at % 4 === 1 && g > 240 && levels[at - 1] < 20);
    }"""
    assert not page.evaluate(greens)
    page.mouse.move(*points[200])
    page.mouse.wheel(0, -600)
    page.evaluate(NEXT_FRAME)
    assert page.evaluate(greens)


def test_labels_load_as_a_spreadsheet_saves_them(page):
    lines = ["Mine;", "ID;Label", "0.png;a", '\'=1+1.png; "b;c"', "1.png;NA", ";", "gone.png;a"]
    load(page, "\r\n".join(lines).encode("utf-8-sig"))
    expect(page.locator("#status")).to_contain_text("Loaded 2 labels")
    wanted = {"0.png": "a", "'=1+1.png": "b;c", "gone.png": "a"}
    for content, cause in {
        "id,label\n0.png,é".encode("latin-1"): "UTF-8",
        b'id,label\n0.png,"open\n1.png,b': "quote",
        b"id,label\nother.png,b": "none of these",
    }.items():
        load(page, content)
        expect(page.locator("#status")).to_contain_text(cause)
    assert saved(page) == wanted


def test_a_sample_says_so_and_keeps_the_labels_of_the_rest(page, made, monkeypatch):
    monkeypatch.setattr(offline, "MAX_SHOWN", 100)
    cluster(made / "f.npz", "out", 3, labels=dict.fromkeys(IDS[:150], "a"))
    visit(page, "out")
    expect(page.locator(".notice:visible")).to_contain_text("a sample of 100")
    assert sizes(page) == SIZES
    expect(page.locator("#progress")).to_have_text("150 labelled")
    assert saved(page) == dict.fromkeys(IDS[:150], "a")


@pytest.mark.slow
@pytest.mark.parametrize(
    "rows",
    [
        ["id,label", "0.png,1.0", "1.png,1", "2.png, Kröte ", "3.png,n/a", "4.png,'=x"],
        ["id,class,label", "0.png,a,b", "1.png,c,"],
        ["id,class,category", "0.png,a,b"],
        ["id,label,class", "0.png,,a"],
        ["id,label", "0.png,Straße", "1.png,STRASSE"],
        ["id,label", "0.png,sp.", "1.png,sp"],
        ["id\tlabel\tsource", "0.png\ta\tpredicted", "1.png\tb\tgiven"],
    ],
)
def test_a_file_loads_as_the_verbs_read_it_or_is_refused_as_they_refuse_it(page, rows):
    Path("l.csv").write_text("\n".join(rows), "utf-8")
    load(page, Path("l.csv").read_bytes())
    try:
        wanted, _ = LabelTable(Path("l.csv"), np.array(IDS)).given_labels()
    except UserError:
        expect(page.locator("#status")).to_contain_text("was not loaded")
    else:
        expect(page.locator("#status")).to_contain_text("Loaded")
        saved(page)
        assert LabelTable(Path("labels.csv"), np.array(IDS)).given_labels()[0] == wanted


@pytest.mark.slow
def test_the_map_stays_put_keeps_its_lasso_and_resets(page):
    def drawing():
        page.evaluate(NEXT_FRAME)
        return page.locator("#map").evaluate("map => map.toDataURL()")

    box, first = page.locator("#map").bounding_box(), drawing()
    page.click("#closer")
    assert drawing() != first
    page.click("#whole")
    assert drawing() == first
    page.check("#lasso")
    page.mouse.move(box["x"] + 1, box["y"] + box["height"] - 1)
    page.mouse.down()
    for corner in (box["x"], 0), (1_279, 0), (1_279, 719):
        page.mouse.move(*corner)
    page.mouse.up()
    expect(page.locator("#size")).to_have_text("240 images, 240 selected")
    assert page.locator("#map").bounding_box() == box
    press(page, "]")
    page.get_by_role("button", name="Lasso").click()
    expect(page.locator("#size")).to_have_text("240 images")


@pytest.mark.slow
def test_a_tablet_shows_every_part_selects_several_and_pinches(browser, made):
    with browser.new_context(viewport={"width": 820, "height": 1_100}, has_touch=True) as context:
        visit(page := context.new_page(), made / "out")
        page.locator("#several").tap()
        for tile in 0, 2:
            page.locator(".tile").nth(tile).tap()
        expect(page.locator("#apply")).to_have_text("Label 2 images")
        for part in "#map", "#image", "#gallery":
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
        page.locator("#enlarge").tap()
        box, touch = page.locator("#stage").bounding_box(), context.new_cdp_session(page)
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        before = page.locator("#stage canvas").bounding_box()
        for kind, gap in ("touchStart", 30), ("touchMove", 45), ("touchMove", 60):
            fingers = [{"x": x - gap, "y": y}, {"x": x + gap, "y": y}]
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
        page.evaluate(NEXT_FRAME)
        after = page.locator("#stage canvas").bounding_box()
        assert after["width"] == pytest.approx(2 * before["width"], rel=0.02)
        assert after["x"] + after["width"] / 2 == pytest.approx(x, abs=8)


def test_a_narrow_screen_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.locator(".tile").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
