"""The report keeps every label, whatever happens between two visits."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.helpers import blobs, save
from tests.report.browsing import chromium, label, load, offline_page, press, saved, visit
from tf_equivariant import cluster
from tf_equivariant.report import offline

pytestmark = pytest.mark.slow  # Each test clusters several times, and drives a browser.

COUNT = 60
IDS = [f"{number}.png" for number in range(COUNT)]


@pytest.fixture(scope="module")
def browser():
    yield from chromium()


@pytest.fixture
def page(browser):
    yield from offline_page(browser)


def report(numbers=range(COUNT), *, root=".", scene=0, model=0, clusters=3, labels=None):
    """Clusters the images `NUMBER.png` in `root/out`. Another `scene` gives other pictures."""
    shutil.rmtree(photos := Path(root, "photos"), ignore_errors=True)
    ids = [f"{number}.png" for number in numbers]
    for number, name in zip(numbers, ids, strict=True):
        save(
            photos / name, np.random.default_rng([scene, number]).integers(0, 256, (8, 8, 3), "u1")
        )
    projection = np.random.default_rng([scene, model]).normal(size=(8, 8))
    features = {"features": (blobs(300)[0] @ projection)[list(numbers)], "ids": ids}
    cluster(features, Path(root, "out"), clusters, data=photos, labels=labels, previous=False)
    return Path(root, "out")


def label_unlabelled(page, count, name):
    """Labels the first `count` images that have no label."""
    page.get_by_role("button", name="Unlabelled").click()
    press(page, "ArrowRight", *["Shift+ArrowRight"] * (count - 1))
    label(page, name)


def select(page, name):
    """Selects the first image that has this label, and returns its id."""
    page.locator("#labels button", has_text=name).click()
    page.locator(".tile").first.click()
    return page.inner_text("#id")


def total(text):
    """Matches the header's count, whatever it adds about labels given in bulk."""
    return re.compile(f"^{text}")


def counts(labels):
    return {name: list(labels.values()).count(name) for name in labels.values()}


def choose(page, choice):
    page.click("#review")
    page.get_by_role("button", name=choice).first.click()
    press(page, "Escape")


def test_no_label_is_lost_from_a_save_to_more_images(page):
    visit(page, report())
    label_unlabelled(page, 8, "saved")
    first = saved(page)
    label_unlabelled(page, 5, "later")
    visit(page, report(clusters=5, labels="labels.csv"))
    expect(page.locator("#status")).to_contain_text("restored your work on 5 images")
    label_unlabelled(page, 3, "last")
    visit(page, report(range(COUNT + 40)[::-1], clusters=4, labels="labels.csv"))
    found = saved(page)
    assert counts(found) == {"saved": 8, "later": 5, "last": 3} and first.items() <= found.items()


def test_no_label_is_lost_above_20_000_images(page):
    count = 30_000
    values, ids = blobs(2 * count, 4)[0], np.array([f"train/{n}" for n in range(2 * count)])
    given = dict.fromkeys(ids[:30].tolist(), "given")
    cluster(
        {"features": values[:count], "ids": ids[:count]}, "out", 3, method="kmeans", labels=given
    )
    visit(page, "out")
    label(page, "saved")
    first = saved(page)
    shutil.copy("labels.csv", "first.csv")
    label(page, "later")
    wanted = saved(page)
    assert given.items() <= first.items() < wanted.items()
    more = {"features": values[::-1], "ids": ids[::-1]}
    cluster(more, "out", 5, method="kmeans", labels="first.csv", seed=1)
    visit(page, "out")
    shown = page.evaluate("JSON.parse(document.getElementById('data').text).ids")
    assert len(shown) == 20_000 and wanted.keys() - first.keys() - set(shown)
    expect(page.locator("#progress")).to_have_text(total(f"{len(wanted):,} labelled"))
    assert saved(page) == wanted


def test_labels_outlive_a_new_model_a_move_and_the_loss_of_the_pictures(page):
    visit(page, report())
    label(page, "a")
    wanted = saved(page)
    visit(page, moved := report(root="moved", model=1))
    assert saved(page) == wanted
    label_unlabelled(page, 2, "b")
    wanted = saved(page)
    features = blobs(300)[0] @ np.random.default_rng([0, 1]).normal(size=(8, 8))
    cluster({"features": features[:COUNT], "ids": IDS}, moved, 3)
    visit(page, moved)
    assert saved(page) == wanted


def test_labels_outlive_a_model_that_reads_the_files_otherwise(page):
    for number in range(12):
        save(f"deep/{number}.png", np.random.default_rng(number).integers(0, 4096, (8, 8), "u2"))
    for white in 4095, 8000:
        image = {"height": 8, "width": 8, "channels": 1, "intensity_range": [0, white]}
        source = json.dumps({"data": {"data": "deep", "split": "all"}, "image": image})
        cluster({"features": white * blobs(12)[0], "ids": IDS[:12], "source": source}, "out", 3)
        visit(page, "out")
        label_unlabelled(page, 2, str(white))
    assert counts(saved(page)) == {"4095": 2, "8000": 2}


def test_labels_wait_for_images_that_were_removed(page):
    visit(page, report())
    label_unlabelled(page, COUNT, "a")
    saved(page)
    visit(page, report(range(40), labels="labels.csv"))
    expect(page.locator("#progress")).to_have_text(total("40 labelled"))
    expect(page.locator("#status")).to_contain_text("lacks the images of 20 labels")
    visit(page, report(labels=dict.fromkeys(IDS[:40], "a")))
    assert saved(page) == dict.fromkeys(IDS, "a")


@pytest.mark.parametrize("root", [".", "other"])
def test_data_sets_with_the_same_ids_keep_their_own_labels(page, root):
    visit(page, report())
    label_unlabelled(page, 9, "first")
    visit(page, report(root=root, scene=1))
    expect(page.locator("#progress")).to_have_text(total("0 labelled"))
    label_unlabelled(page, COUNT, "second")
    visit(page, report())
    assert counts(saved(page)) == {"first": 9}
    visit(page, report(root=root, scene=1))
    assert counts(saved(page)) == {"second": COUNT}


def test_labels_of_images_that_were_all_edited_are_offered(page):
    visit(page, report())
    label_unlabelled(page, 9, "a")
    wanted = saved(page)
    visit(page, report(scene=1))
    choose(page, "use them")
    assert saved(page) == wanted


def test_an_id_that_passes_to_another_image_leaves_its_label_behind(page):
    visit(page, report())
    label_unlabelled(page, COUNT, "a")
    save("photos/7.png", np.zeros((8, 8, 3), np.uint8))
    cluster({"features": blobs(COUNT)[0], "ids": IDS}, "out", 3, data="photos")
    visit(page, "out")
    label_unlabelled(page, 1, "new")
    assert saved(page) == dict.fromkeys(IDS, "a") | {"7.png": "new"}
    visit(page, report())
    assert saved(page) == dict.fromkeys(IDS, "a")


def test_edits_to_the_saved_file_win_and_can_be_taken_back(page):
    visit(page, report())
    label_unlabelled(page, 6, "a")
    before = saved(page)
    label_unlabelled(page, 2, "unsaved")
    changed, removed, *rest = before
    edited = {changed: "b"} | dict.fromkeys(rest, "a")
    visit(page, report(labels=edited))
    page.reload()
    expect(page.locator("#overruled")).to_contain_text("changed or removed 2 labels")
    found = saved(page)
    assert edited.items() <= found.items() and removed not in found
    assert counts(found)["unsaved"] == 2
    choose(page, "Restore mine")
    visit(page, report(labels=edited))
    expect(page.locator("#overruled")).to_be_hidden()
    assert counts(saved(page)) == {"a": 6, "unsaved": 2}


@pytest.mark.parametrize("saves_again", [False, True])
def test_changes_and_removals_in_the_page_win_over_an_older_file(page, saves_again):
    visit(page, report())
    label_unlabelled(page, 6, "a")
    wanted = dict(older := saved(page))
    visit(page, report(labels=older))
    wanted[select(page, "a")] = "b"
    label(page, "b")
    del wanted[select(page, "a")]
    press(page, "Delete")
    if saves_again:
        saved(page)
    for given in older, wanted:
        visit(page, report(labels=given))
        assert saved(page) == wanted


def test_a_file_that_shares_a_few_labels_removes_none(page):
    visit(page, report())
    label_unlabelled(page, 9, "a")
    wanted = saved(page)
    visit(page, report(labels={min(wanted): "a"}))
    assert saved(page) == wanted


def test_two_tabs_keep_each_others_labels_and_their_own_undo(page):
    visit(page, report())
    visit(other := page.context.new_page(), "out")
    label_unlabelled(page, 3, "a")
    expect(other.locator("#progress")).to_have_text(total("3 labelled"))
    label_unlabelled(other, 2, "b")
    expect(page.locator("#progress")).to_have_text(total("5 labelled"))
    press(page, "Control+z")
    expect(other.locator("#progress")).to_have_text(total("2 labelled"))
    # A tab that has missed the other's news must still not write over it.
    page.evaluate("window.onstorage = null")
    label_unlabelled(other, 4, "c")
    wanted = saved(other)
    page.locator("#clusters button").last.click()
    label(page, "d")
    visit(other, "out")
    expect(other.locator("#labels")).to_contain_text("d")
    assert wanted.items() < saved(other).items()


def test_a_merge_in_one_tab_does_not_redirect_a_name_in_another(page):
    visit(page, report())
    visit(other := page.context.new_page(), "out")
    press(page, "]", "Enter", "a")
    other.locator("#clusters button").nth(1).click(modifiers=["Control"])
    press(other, "m")
    press(page, "Enter")
    assert counts(saved(page)) == {"a": COUNT // 3}


def test_a_full_storage_is_announced_and_can_be_cleared(page):
    visit(page, report(root="other", scene=1))
    label_unlabelled(page, COUNT, "other")
    visit(page, report())
    page.evaluate("""() => {
        for (let size = 1 << 22; size; size >>= 1)
            try { localStorage.setItem(size, "x".repeat(size)) } catch {}
    }""")
    label_unlabelled(page, 2, "a")
    expect(page.locator("#unkept")).to_be_visible()
    page.on("dialog", lambda question: question.accept())
    choose(page, "Delete them")
    expect(page.locator("#unkept")).to_be_hidden()
    visit(page, "out")
    assert counts(saved(page)) == {"a": 2}


def test_without_storage_the_page_says_so_and_still_saves(page):
    page.add_init_script(
        "Object.defineProperty(window, 'localStorage', {get() { throw new DOMException('') }})"
    )
    visit(page, report())
    expect(page.locator("#unkept")).to_be_visible()
    label_unlabelled(page, 2, "a")
    leaving = "!dispatchEvent(new Event('beforeunload', {cancelable: true}))"
    assert page.evaluate(leaving)
    assert counts(saved(page)) == {"a": 2} and not page.evaluate(leaving)


def test_loading_tells_what_it_replaces_skips_and_refuses(page):
    visit(page, report(labels={"0.png": "mine", "1.png": "mine"}))
    load(page, b"id,label\n2.png,a\n2.png,b")
    expect(page.locator("#status")).to_contain_text("not loaded: 2.png is labelled “a” and “b”")
    rows = ["0.png,a,1,given", "1.png,a,0.6,predicted", "2.png,a,1,given", "gone.png,a,1,given"]
    load(page, "\n".join(["id,label,confidence,source", *rows]).encode())
    for told in "Loaded 2 labels", "replaced 1 label", "Skipped 1 row", "such as gone.png":
        expect(page.locator("#status")).to_contain_text(told)
    expect(page.locator("#progress")).to_have_text(total("3 labelled"))
    choose(page, "Restore mine")
    choose(page, "Discard them")
    assert saved(page) == {"0.png": "mine", "1.png": "mine", "2.png": "a"}


def store_in_first_format(page, ids, labels, given=(), column=None):
    """Stores labels as a page of the first format did, and returns their key."""
    column = column or [dict(given).get(name, "") for name in ids]
    digest = hashlib.sha256(json.dumps([None, ids, column]).encode()).hexdigest()
    key = f"tf-equivariant {digest[:16]}"
    names = sorted({"", *labels.values()})
    rows = [names.index(labels.get(name, "")) for name in ids]
    stored = json.dumps({"names": names, "rows": rows, "elsewhere": []})
    Path("blank.html").touch()
    page.goto(Path("blank.html").resolve().as_uri())
    page.evaluate("([key, text]) => localStorage.setItem(key, text)", [key, stored])
    return key


def replace_with_first_format(page, folder, labels):
    """Makes the folder's page one of the first format, with these labels stored by position."""
    text = (folder / "report.html").read_text("utf-8")
    data = json.loads(re.findall(r'<script id="data"[^>]*>([^<]*)', text)[0])
    by_id = dict(zip(data["ids"], labels, strict=True))
    key = store_in_first_format(page, data["ids"], by_id, column=["unknown to later pages"])
    old = {name: data[name] for name in ("ids", "labels", "elsewhere", "names", "sheets")}
    old = json.dumps(old | {"keys": {"labels": key}})
    head = '<meta http-equiv="Content-Security-Policy"><title>3 clusters</title>'
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "report.html").write_text(
        f'{head}<script id="data" type="application/json">{old}</script>'
    )
    return {name: label for name, label in by_id.items() if label}


def test_labels_are_recovered_from_two_keys_of_the_first_format(page):
    given = dict.fromkeys(IDS[:6], "saved")
    store_in_first_format(page, IDS, given | dict.fromkeys(IDS[6:9], "unsaved"))
    store_in_first_format(page, IDS, given | {"0.png": "", "6.png": "猫"}, given)
    visit(page, report(labels=given))
    assert counts(saved(page)) == {"saved": 5, "unsaved": 2, "猫": 1}
    visit(page, report(root="other", scene=1))
    expect(page.locator("#progress")).to_have_text(total("0 labelled"))


def test_labels_of_the_first_format_are_recovered_after_images_were_added(page):
    report(range(0, COUNT, 2))
    store_in_first_format(page, IDS[::2], wanted := {"2.png": "a", "58.png": "b"})
    for name in IDS[1::2]:
        save(f"photos/{name}", np.zeros((8, 8, 3), np.uint8))
    cluster({"features": blobs(COUNT)[0], "ids": IDS}, "new", 3, data="photos")
    visit(page, "new")
    assert saved(page) == wanted


@pytest.mark.parametrize("max_shown", [COUNT, 40])
def test_a_replaced_page_of_the_first_format_gives_up_its_labels(page, monkeypatch, max_shown):
    monkeypatch.setattr(offline, "MAX_SHOWN", max_shown)
    wanted = replace_with_first_format(page, report(), ["a", "", "b", ""] * (max_shown // 4))
    report(range(10, 100), clusters=4)
    visit(page, report(range(100)[::-1], model=1))
    assert saved(page) == wanted


def test_a_replaced_page_of_other_images_only_offers_its_labels(page):
    wanted = replace_with_first_format(page, report(), ["a", ""] * (COUNT // 2))
    visit(page, report(scene=1))
    expect(page.locator("#progress")).to_have_text(total("0 labelled"))
    choose(page, "use them")
    assert saved(page) == wanted
