"""The report, as a person uses it, in Chromium."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import blobs, read_csv, save
from tf_equivariant import classify, cluster, embed
from tf_equivariant.analysis.report import render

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
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        # So that the browser itself looks up no host.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND"
        yield playwright.chromium.launch(executable_path=program, args=[rules])


@pytest.fixture
def page(browser, made):
    """The report, offline. Any error in its script, or any request, fails the test."""
    with browser.new_context(offline=True) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda sent: sent.is_navigation_request() or faults.append(sent.url))
        visit(page, made / "out")
        yield page
    assert not faults


def visit(page, folder):
    page.goto(Path(folder, "report.html").resolve().as_uri())
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def label(page, text):
    press(page, "Enter")
    page.keyboard.insert_text(text)
    press(page, "Enter")


def saved(page):
    with page.expect_download() as download:
        press(page, "Control+s")
    download.value.save_as("labels.csv")
    return {row["id"]: row["label"] for row in read_csv("labels.csv")}


def load(page, content):
    page.set_input_files("#file", {"name": "l.csv", "mimeType": "text/csv", "buffer": content})


def sizes(page):
    return [int(text) for text in page.locator("#clusters small").all_inner_texts()]


def colour_of(canvas):
    found = canvas.evaluate("c => [...c.getContext('2d').getImageData(4, 4, 1, 1).data]")
    return tuple(255 * round(level / 255) for level in found[:3])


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
    assert (found["id"].tolist(), found["label"].tolist()) == ([unlabelled], names[:1])
    again = cluster(made / "f.npz", "again", 3, labels="labels.csv")
    visit(page, "again")
    assert again["names"] == page.locator("#clusters bdi").all_inner_texts() == names


def test_every_member_is_shown_with_its_picture_and_its_name_as_text(page):
    assert page.locator(".tile").count() < 100
    seen = set()
    for top in range(0, 5_000, 450):
        page.evaluate("top => { document.getElementById('gallery').scrollTop = top }", top)
        page.evaluate(NEXT_FRAME)
        seen |= set(page.locator(".tile bdi").all_inner_texts())
    assert seen == set(IDS[:200])
    press(page, "]", "]")
    assert set(page.locator(".tile bdi").all_inner_texts()) == set(IDS[-10:])
    assert [colour_of(each) for each in page.locator("#clusters canvas").all()] == COLOURS
    page.locator(".tile").first.click()
    assert [colour_of(each) for each in page.locator("#neighbours canvas").all()[:9]] == COLOURS[
        2:
    ] * 9
    press(page, "n")
    expect(page.locator("#size")).to_have_text("17 images, 1 selected")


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
        expect(page.locator("#progress")).to_have_text(f"{count} labelled")
    label(page, "ODD")
    label(page, "NA")
    assert set(saved(page).values()) == {"odd"}


def test_suggestions_are_labelled_one_after_another(page):
    for name in "ab":
        page.get_by_role("button", name="Suggested").click()
        label(page, name)
    label(page, "c")
    assert page.locator(".tile .label").all_inner_texts() == ["a", "b", "c"]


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
    monkeypatch.setattr(render, "MOST_SHOWN", 100)
    cluster(made / "f.npz", "out", 3, labels=dict.fromkeys(IDS[:150], "a"))
    visit(page, "out")
    expect(page.locator(".notice:visible")).to_contain_text("a sample of 100")
    assert len(sizes(page)) == 3 and sum(sizes(page)) == 100
    assert saved(page) == dict.fromkeys(IDS[:150], "a")


def test_a_narrow_screen_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.locator(".tile").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
