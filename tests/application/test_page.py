"""The labelling application, as a person uses it, in Chromium."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.application.serving import IDS, KINDS, NAMES, on_disk, served, write_project
from tests.helpers import read_csv
from tests.report.browsing import chromium, label, load, press
from tf_equivariant import classify, cluster

pytestmark = pytest.mark.slow  # Each test starts a server, and drives a browser.
# Another test may have the other core, and the first fit takes a second or two.
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    yield from chromium()


@pytest.fixture
def server(once):
    shutil.copytree(once("application", write_project), ".", dirs_exist_ok=True)
    with served("--no-browser", "--port", 0) as server:
        yield server


@pytest.fixture
def page(browser, server):
    with browser.new_context() as context:
        faults = []
        context.on("weberror", lambda error: faults.append(error.error))
        yield opened(context, server)
    assert not faults


def opened(context, server):
    page = context.new_page()
    page.goto(server.url)
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")
    return page


def settled(page):
    """Waits until every change is saved and the predictions follow; returns the labels on disk."""
    expect(page.locator("#saving")).to_have_text("Saved")
    expect(page.locator("body")).to_have_attribute("data-fitting", "false")
    return on_disk()


def open_group(page, key):
    page.locator("nav button").evaluate_all(
        "(all, key) => all.find(each => each.dataset.key === key).click()", key
    )


def shown_ids(page):
    return page.locator(".tile").evaluate_all("tiles => tiles.map(tile => tile.title)")


def test_the_whole_loop_from_no_labels_to_a_classifier(page):
    names = ['<i>a</i>, "b"', "=猫", "ثالث"]
    settled(page)
    open_group(page, "suggested")
    for _ in range(4):
        label(page, names[KINDS[IDS.index(page.inner_text("#id"))]])
    assert len(singly := settled(page)) == 4 and {*singly.values()} == {*names}
    assert sorted(page.locator("#labels bdi").all_inner_texts()) == sorted([*names, "", "", ""])

    open_group(page, f"predicted {names[0]}")
    rejected = shown_ids(page)[0]
    press(page, "ArrowRight", "Delete", "Escape")
    settled(page)
    assert rejected not in (offered := shown_ids(page))
    page.locator(".tile").nth(19).click(modifiers=["Shift"])
    expect(page.locator("#target")).to_contain_text(f"Accepts 20 images as “{names[0]}”")
    press(page, "Enter", "Enter")
    assert settled(page) == singly | dict.fromkeys(offered[:20], names[0])
    assert [row["source"] for row in read_csv("out/labels.csv")] == ["single"] * 4 + [
        "accepted"
    ] * 20
    expect(page.locator("#progress")).to_have_text("24 labelled, 20 in bulk")

    found = classify("f.npz", labels="out/labels.csv")
    assert found["label"].tolist() == np.array(names)[KINDS].tolist()


def test_a_wrong_label_is_listed_until_it_is_confirmed_and_recall_is_shown(page):
    Path("out/labels.csv").write_text(
        "id,label\n230.png,red\n"
        + "".join(
            f"{row}.png,{'red' if row < 230 else 'green'}\n"
            for row in [*range(9), *range(231, 240)]
        )
    )
    expect(page.locator("#merged")).to_contain_text("Took 19 labels from labels.csv")
    expect(page.locator("#labels bdi[data-note='recall 90%']")).to_have_text("red")
    open_group(page, "mistakes")
    expect(page.locator(".tile bdi")).to_have_text(["red, or green?"])
    press(page, "Enter", "Enter")
    assert settled(page)["230.png"] == "red" and not shown_ids(page)


def test_a_killed_server_loses_nothing(page, server):
    label(page, "saved")
    wanted = settled(page)
    server.process.kill()
    server.process.wait()
    label(page, "waiting")
    expect(page.locator("#unsaved")).to_contain_text("1 change will be saved")
    expect(page.locator("#saving")).to_have_text("Not saved")
    assert on_disk() == wanted
    with served("--no-browser", "--port", server.port) as again:
        other = opened(page.context, again)
        expect(page.locator("#unsaved")).to_be_hidden()
        assert settled(other) == settled(page) == wanted | dict.fromkeys(IDS[230:260], "waiting")
        assert len(Path("out/label-history.jsonl").read_text().splitlines()) == 3
        # The history on disk lets a tab undo what was done before it, and before its server.
        last = opened(page.context, again)
        press(last, "Control+z", "Control+z")
        assert not settled(last)


def test_a_change_outlives_a_lost_connection_and_its_tab(page, server):
    page.route("**/changes?*", lambda route: route.abort())
    label(page, "waiting")
    expect(page.locator("#unsaved")).to_be_visible()
    context = page.context
    page.close()
    assert settled(opened(context, server)) == dict.fromkeys(IDS[:230], "waiting")


def test_two_tabs_keep_each_others_labels_their_own_undo_and_their_own_targets(page, server):
    other = opened(page.context, server)
    press(page, "]", "Enter", "x")
    press(other, "]", "ArrowRight")
    chosen = other.inner_text("#id")
    label(other, "mine")
    press(other, "Escape")
    other.locator("#clusters button").last.click(modifiers=["Control"])
    press(other, "m")
    settled(other)
    expect(page.locator("#clusters button")).to_have_count(2)
    expect(page.locator("#target")).to_contain_text("goes to 29 images")
    press(page, "Enter")
    assert settled(page) == dict.fromkeys(IDS[230:260], "x") | {chosen: "mine"}
    expect(other.locator("#progress")).to_contain_text("30 labelled")
    press(other, "Control+z", "Control+z")
    assert settled(other).keys() == {*IDS[230:260]} - {chosen}
    expect(page.locator("#clusters button")).to_have_count(3)


def test_the_page_says_what_a_label_will_replace_and_the_history_takes_it_back(page):
    press(page, "]", "]")
    label(page, "old")
    press(page, "ArrowRight", "Shift+ArrowRight", "Enter", *"new")
    expect(page.locator("#target")).to_contain_text("2 images that you selected, replacing 2 “old”")
    press(page, "Enter")
    expect(page.locator("#status")).to_have_text("Labelled 2 images “new”, replacing 2 “old”.")
    open_group(page, "label old")
    label(page, "OLD")
    assert sorted(settled(page).values()) == ["OLD"] * 8 + ["new"] * 2
    assert page.locator("#labels kbd").all_inner_texts() == ["1", "2"]
    page.click("#history")
    page.locator("#changeList button").nth(1).click()
    expect(page.locator("#changeList tr").first).to_contain_text("Undid: Labelled 2 images")
    assert len({*settled(page).values()}) == 1


def test_a_new_clustering_and_an_unreadable_file_are_announced(page):
    label(page, "a")
    wanted = settled(page)
    Path("out/labels.csv").write_bytes("id,label\n0.png,é\n".encode("latin-1"))
    expect(page.locator("#trouble")).to_contain_text("CSV UTF-8")
    page.click("#setAside")
    expect(page.locator("#trouble")).to_be_hidden()
    cluster("f.npz", "out", 5, data="photos")
    page.click("#reload")
    expect(page.locator("h1")).to_have_text("270 images in 5 clusters")
    assert settled(page) == wanted


def test_a_file_is_loaded_by_the_verbs_own_rules(page):
    load(page, b"image;class\n0.png;a\n0.png;b")
    expect(page.locator("#status")).to_contain_text("l.csv, line 3: '0.png' is labelled")
    load(page, b"image;class\n/data/0.png;a\n1;a\ngone.png;b")
    expect(page.locator("#status")).to_contain_text("such as gone.png")
    expect(page.locator("#progress")).to_have_text("2 labelled")


def test_every_image_is_found_by_page_name_and_metadata(page):
    open_group(page, "all")
    first = shown_ids(page)
    press(page, "PageDown")
    assert sorted(first + shown_ids(page)) == sorted(IDS)
    for name in NAMES:
        page.fill("#search", name[:-2].upper())
        assert page.locator(".tile bdi").all_inner_texts() == [name]
    page.fill("#search", "")
    page.select_option("#column", label="well")
    page.fill("#value", "a1")
    page.select_option("#sort", label="depth, rising")
    assert shown_ids(page) == [IDS[row] for row in range(265, 0, -12) if KINDS[row] != 1]
    page.select_option("#column", label="depth")
    page.fill("#to", "5")
    assert shown_ids(page) == NAMES[::-1]
    page.select_option("#colour", label="well")
    expect(page.locator("#legend")).to_contain_text("<B3>")
    open_group(page, "cluster 1")
    expect(page.locator("#batch")).to_contain_text("100% of it has the well <B3>")


def test_an_image_is_labelled_at_full_size(page):
    page.fill("#search", "deep")
    page.locator(".tile").dblclick()
    expect(page.locator("#format")).to_have_text("40 × 30, uint16")
    page.select_option("#channel", "2")
    picture = page.locator("#stage img[src*='channel=2']")
    width = picture.bounding_box()["width"]
    page.click("#larger")
    assert picture.bounding_box()["width"] == pytest.approx(2 * width)
    label(page, "seen")
    assert settled(page) == {"deep.tif": "seen"}
