import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from tests.helpers import cli, read_csv, refusal, result, save, texture
from tf_equivariant import duplicates
from tf_equivariant.analysis import neighbours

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
    monkeypatch.setattr(neighbours, "_MOST_EXACT", most_exact)
    shutil.copytree("originals", "copies", dirs_exist_ok=True)
    shutil.copy("copies/19.png", "copies/19 (copy).png")
    found = result("duplicates", *listed("copies"), "--out", "d.csv", "--sheet", "d.png")
    assert sorted(found["groups"]) == sorted([*groups, ["19.png", "19 (copy).png"]])
    kept = [row["id"] for row in read_csv("d.csv") if row["keep"] == "1"]
    assert found["confirmed"] and kept == found["keep"] == [group[0] for group in found["groups"]]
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


def test_without_the_images_nothing_is_marked_to_go():
    values = np.random.default_rng(0).normal(size=(20, 50))
    np.savez("f.npz", features=values[[*range(20), 3]])
    assert "may be no copies" in cli("duplicates", "f.npz", "--out", "d.csv")[2]
    assert [(row["id"], row["keep"]) for row in read_csv("d.csv")] == [("3", "1"), ("20", "1")]
    assert not duplicates("f.npz")["confirmed"]


@pytest.mark.parametrize("sizes", [[(1, 1)], [(1, 1), (2, 300), (300, 1), (5, 5), (5, 5)]])
def test_slivers_and_specks(sizes):
    for seed, size in enumerate(sizes):
        save(f"odd/{seed}.png", np.random.default_rng(seed).integers(0, 256, size, np.uint8))
    assert result("duplicates", *listed("odd"))["groups"] == []
