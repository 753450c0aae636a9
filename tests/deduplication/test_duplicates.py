import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from skimage import data

from tests.helpers import cli, read_csv, refusal, result, save, texture
from tf_equivariant import duplicates, embed
from tf_equivariant.deduplication.originals import _square
from tf_equivariant.features import neighbours

CHANGES = {
    "exact": lambda image: image,
    "shrunk": lambda image: image.resize((58, 48)),
    "cut": lambda image: image.crop((10, 8, 96, 80)),
    "quarter": lambda image: image.rotate(90, expand=True),
    "turned": lambda image: image.rotate(33, Image.Resampling.BICUBIC),
    "mirrored": ImageOps.mirror,
    "all": lambda image: ImageOps.mirror(image.crop((0, 8, 86, 80)).resize((52, 43))).rotate(180),
}


def listed(folder):
    """Returns the arguments for a folder's images. Their features play no part."""
    ids = sorted(path.name for path in Path(folder).iterdir())
    np.savez(f"{folder}.npz", features=np.zeros((len(ids), 1)), ids=ids)
    return f"{folder}.npz", "--data", folder


@pytest.fixture
def groups():
    """Fills `originals` and `copies`; returns the pairs of names."""
    for seed in range(20):
        save(f"originals/{seed}.png", texture(80, 96, seed))
    for seed, (name, change) in enumerate(CHANGES.items()):
        save(f"copies/{name}.jpg", change(Image.open(f"originals/{seed}.png")), quality=60)
    return [[f"{seed}.png", f"{name}.jpg"] for seed, name in enumerate(CHANGES)]


@pytest.mark.parametrize("most_exact", [10_000, 10])
def test_changed_copies_are_grouped_behind_the_best(groups, most_exact, monkeypatch):
    monkeypatch.setattr(neighbours, "_MAX_EXACT", most_exact)
    shutil.copytree("originals", "copies", dirs_exist_ok=True)
    shutil.copy("copies/19.png", "copies/19 (copy).png")
    found = result("duplicates", *listed("copies"), "--out", "d.csv", "--sheet", "d.png")
    assert sorted(found["groups"]) == sorted([*groups, ["19.png", "19 (copy).png"]])
    kept = [row["id"] for row in read_csv("d.csv") if row["keep"] == "1"]
    assert kept == found["keep"] == [group[0] for group in found["groups"]]
    assert Image.open("d.png").size == (2 * 98, 8 * 98)


def test_blank_frames_are_listed_and_change_nothing_else(groups):
    shutil.copytree("originals", "copies", dirs_exist_ok=True)
    for seed in range(40):
        noise = np.random.default_rng(seed // 2).integers(0, 5, (80, 96), np.uint8)
        save(f"copies/blank{seed}.png", noise + np.uint8(250 * (seed < 20)))
    found = result("duplicates", *listed("copies"))
    assert sorted(found["groups"]) == groups and len(found["blank"]) == 40


def test_a_speck_in_a_large_noisy_frame_is_not_blank():
    frame = np.random.default_rng(0).normal(30, 5, (512, 512)).astype(np.uint8)
    save("frames/empty.png", frame)
    frame[100:104, 200:204] += 60
    save("frames/speck.png", frame)
    assert result("duplicates", *listed("frames"))["blank"] == ["empty.png"]


def test_like_things_in_one_pose_are_no_copies():
    random = np.random.default_rng(0)
    for number in range(12):
        image = Image.new("L", (64, 64), 255)
        ImageDraw.Draw(image).ellipse([8, 20, 56, 44], 150)
        for x, y in random.uniform([16, 25], [44, 35], (5, 2)):
            ImageDraw.Draw(image).ellipse([x, y, x + 3, y + 3], 40)
        save(f"cells/{number}.png", image)
    save("cells/stained.png", ImageOps.colorize(image, "black", "white", (190, 95, 130)))
    assert result("duplicates", *listed("cells"))["groups"] == []


def test_leaks_are_only_between_the_sets(groups):
    shutil.copy("originals/19.png", "originals/20.png")
    shutil.copy("originals/18.png", "copies/same.png")
    other, _, folder = listed("originals")
    words = ["duplicates", *listed("copies"), "--against", other]
    found = result(*words, "--against-data", folder, "--out", "leaks.csv")
    pairs = [[row["against"], row["id"]] for row in read_csv("leaks.csv")]
    assert sorted(pairs) == sorted([*groups, ["18.png", "same.png"]]) and len(found["groups"]) == 8
    assert "--against-data" in refusal(*words)


def test_without_the_images_it_refuses_and_writes_nothing():
    np.savez("f.npz", features=np.ones((4, 8)))
    assert "--data" in refusal("duplicates", "f.npz", "--out", "d.csv")
    save("elsewhere/other.png", texture(40, 40, 0))
    assert "--data" in refusal("duplicates", "f.npz", "--data", "elsewhere", "--out", "d.csv")
    assert not Path("d.csv").exists()


def test_a_deleted_image_is_listed_and_never_kept():
    for name in "abc":
        save(f"set/{name}.png", texture(40, 40, 0))
    words = listed("set")
    Path("set/a.png").unlink()
    found = result("duplicates", *words)
    assert (found["groups"], found["missing"]) == ([["b.png", "c.png"]], ["a.png"])
    assert "--data" in cli("duplicates", *words)[2]


def test_a_copied_or_moved_project_reads_its_own_images(export):
    for name in "ab":
        save(f"project/images/{name}.png", texture(40, 40, 0))
    for seed in range(1, 9):
        save(f"project/images/{seed}.png", texture(40, 40, seed))
    embed(export, "project/images", "project/f.npz")
    shutil.copytree("project", "copy")
    save("copy/images/b.png", texture(40, 40, 99))
    assert duplicates("copy/f.npz")["groups"] == []
    Path("project").rename("moved")
    assert duplicates("moved/f.npz")["groups"] == [["a.png", "b.png"]]


def groups_in(folder, ids=None):
    ids = ids or sorted(path.name for path in Path(folder).iterdir())
    return duplicates({"features": np.zeros((len(ids), 1)), "ids": ids}, data=folder)["groups"]


def test_links_never_cost_the_real_file():
    save("set/store/the real file.png", texture(40, 40, 0))
    Path("set/a.png").symlink_to("b.png")
    Path("set/b.png").symlink_to("store/the real file.png")
    Path("set/c").symlink_to("store")
    os.link("set/store/the real file.png", "set/store/the hard link to it.png")
    real = ["store/the real file.png", "store/the hard link to it.png"]
    assert groups_in("set", ["c/the real file.png", real[0]]) == []
    assert groups_in("set", ["a.png", "b.png"]) == [["b.png", "a.png"]]
    ids = ["a.png", "b.png", "c/the real file.png", "c/the hard link to it.png", *real]
    assert groups_in("set", ids) == [[*real, "b.png", "a.png"]]


def test_every_frame_of_an_animation_counts():
    def animation(name, seeds, change=lambda image: image):
        first, *rest = (change(Image.fromarray(texture(60, 80, seed))) for seed in seeds)
        save(f"set/{name}.png", first, save_all=True, append_images=rest)

    animation("poster", [0])
    animation("one", [0, 1, 2, 3])
    animation("other", [0, 1, 2, 4])
    animation("reordered", [0, 2, 1, 3])
    animation("one mirrored", [0, 1, 2, 3], ImageOps.mirror)
    assert list(map(set, groups_in("set"))) == [{"one.png", "one mirrored.png"}]


@pytest.mark.parametrize("noise", [0, 3])
def test_a_small_subject_tells_the_frames_of_a_burst_apart(noise):
    scene = np.asarray(Image.fromarray(texture(90, 120, 0)).resize((480, 360)), float)
    random = np.random.default_rng(0)
    for number in range(3):
        frame = scene + random.normal(0, noise, (360, 480, 1))
        frame[100 : 100 + 5 * bool(number), 150 * number : 150 * number + 5] -= 30
        save(f"set/{number}.jpg", frame.clip(0, 255).astype(np.uint8), quality=90)
    save("set/copy.jpg", Image.open("set/2.jpg"), quality=70)
    assert groups_in("set") == [["2.jpg", "copy.jpg"]]


def test_pages_of_one_form_differ_by_a_digit():
    for amount in "138", "188", "13.8":
        page = Image.new("L", (500, 700), 255)
        for line in range(20):
            text = f"Item {line} of this form " * (1 + line % 3) + amount * (line == 9)
            ImageDraw.Draw(page).text((30, 30 + 32 * line), text, 0)
        save(f"set/{amount}.png", page)
    save("set/copy.jpg", page, quality=60)
    assert groups_in("set") == [["13.8.png", "copy.jpg"]]


@pytest.mark.parametrize(("background", "noise"), [(255, 0), (20, 2)])
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_shared_overlay_is_no_evidence(background, noise, suffix):
    random = np.random.default_rng(0)
    for number in range(8):
        frame = random.normal(background, noise, (96, 96))
        frame[30 : 36 + number, 40 : 50 - number] -= 8
        image = Image.fromarray(frame.round().astype(np.uint8))
        ImageDraw.Draw(image).text((5, 70), "2024-05-01", 255 - background)
        ImageDraw.Draw(image).rectangle([5, 85, 60, 89], 255 - background)
        save(f"set/{number}.{suffix}", image, quality=90)
    assert groups_in("set") == []


def test_every_channel_and_bit_of_a_measurement_counts():
    Path("set").mkdir()
    stains = np.stack([texture(64, 64, seed)[..., 0] for seed in range(5)]).astype(np.uint16) * 200
    faint, other = stains.copy(), stains.copy()
    faint[0, 20:23, 20:23] += 9
    other[4, 30:40, 30:40] = 0
    named = {"a": stains, "a flipped": stains[:, ::-1], "faint": faint, "other": other}
    for name, values in named.items():
        tifffile.imwrite(f"set/{name}.tif", values, metadata={"axes": "CYX"})
    assert groups_in("set") == [["a.tif", "a flipped.tif"]]
    np.savez("arrays.npz", images=np.stack(list(named.values())).transpose(0, 2, 3, 1))
    assert groups_in("arrays.npz", list("3210")) == [["1", "0"]]


def test_high_bit_depth_is_kept_before_its_export():
    grey = texture(64, 64, 0)[..., 0]
    save("set/raw.png", grey.astype(np.uint16) * 13 + 100)
    save("set/export.png", Image.fromarray(grey).resize((96, 96)))
    assert groups_in("set") == [["raw.png", "export.png"]]


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.crop((8, 6, 96, 80)).resize((176, 148)),
        lambda image: image.filter(ImageFilter.GaussianBlur(1.5)).resize((192, 160)),
        lambda image: image.rotate(20, Image.Resampling.BICUBIC).resize((120, 100)),
        lambda image: image.convert("L").resize((192, 160)),
    ],
    ids=["enlarged crop", "enlarged blur", "lost corners", "grey"],
)
def test_a_larger_copy_that_lost_something_is_not_kept(change):
    grain = np.random.default_rng(0).normal(0, 6, (80, 96, 1))
    image = Image.fromarray((texture(80, 96, 0) + grain).clip(0, 255).astype(np.uint8))
    save("set/original.png", image)
    save("set/copy.png", change(image))
    assert groups_in("set") in ([], [["original.png", "copy.png"]])


def test_an_enlarged_crop_of_a_plain_margin_gives_way_to_the_original():
    image = ImageOps.expand(Image.fromarray(texture(60, 60, 0)), 15, "white")
    save("set/original.png", image)
    save("set/copy.png", image.crop((5, 5, 85, 85)).resize((160, 160)))
    assert groups_in("set") == [["original.png", "copy.png"]]


PHOTOGRAPH = Image.fromarray(data.astronaut()[50:210, 130:330])


@pytest.mark.parametrize("original", ["original.png", "original.jpg"])
@pytest.mark.parametrize(("copy", "quality"), [("a.jpg", 40), ("a.jpg", 90), ("a.png", 100)])
def test_an_enlargement_never_replaces_its_original(original, copy, quality):
    save(f"set/{original}", PHOTOGRAPH, quality=90)
    save(f"set/{copy}", Image.open(f"set/{original}").resize((400, 320)), quality=quality)
    assert groups_in("set") == [[original, copy]]


def test_a_soft_original_is_told_from_its_enlargement_by_the_artefacts():
    image = Image.fromarray(texture(80, 96, 0))
    save("set/original.png", image)
    save("set/a.jpg", image.resize((192, 160)), quality=40)
    assert groups_in("set") == [["original.png", "a.jpg"]]


@pytest.mark.parametrize("blur", [0, 3])
@pytest.mark.parametrize("thumbnail", ["a.png", "a.jpg"])
@pytest.mark.parametrize("size", [(160, 128), (100, 80)])
def test_an_original_replaces_its_thumbnail_even_if_it_is_lossy_or_soft(blur, thumbnail, size):
    save("set/original.jpg", PHOTOGRAPH.filter(ImageFilter.GaussianBlur(blur)), quality=90)
    save(f"set/{thumbnail}", Image.open("set/original.jpg").resize(size), quality=75)
    assert groups_in("set") == [["original.jpg", thumbnail]]


def test_an_aliased_thumbnail_does_not_pass_for_the_sharper_file():
    save("set/original.jpg", texture(80, 96, 0), quality=90)
    save("set/a.png", Image.open("set/original.jpg").resize((67, 56), Image.Resampling.NEAREST))
    assert groups_in("set") == [["original.jpg", "a.png"]]


def test_a_preview_is_padded_with_a_tone_that_its_border_has():
    two_tones = np.repeat(np.float32([[40, 200]] * 16), 16, 1)
    assert (_square(two_tones)[:4] == 200).all()


def test_overlapping_crops_are_no_chain_of_copies():
    scene = texture(100, 140, 0)
    for step in range(4):
        save(f"set/{step}.png", scene[:, 6 * step : 6 * step + 100])
    assert groups_in("set") == []


@pytest.mark.parametrize("sizes", [[(1, 1)], [(1, 1), (2, 300), (300, 1), (5, 5), (5, 5)]])
def test_slivers_and_specks(sizes):
    for seed, size in enumerate(sizes):
        save(f"odd/{seed}.png", np.random.default_rng(seed).integers(0, 256, size, np.uint8))
    assert result("duplicates", *listed("odd"))["groups"] == []
