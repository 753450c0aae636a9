import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import picture, pictures, run_listing_imports, save
from tf_equivariant import embed, load
from tf_equivariant.features import provenance
from tf_equivariant.features.files import read_features
from tf_equivariant.features.source_images import Pixels, warn_of_changed_images

FILE = "out/features.npz"


def write_images(folder, first_seed=0):
    for number in range(8):
        save(f"{folder}/{number}.bmp", picture(20, 20, first_seed + number))


@pytest.fixture(params=["with its origin", "with absolute paths only"])
def project(request, export):
    """A folder `project` with images, a model, and a feature file of either generation."""
    write_images("project/images")
    shutil.copytree(export, "project/out/model")
    embed("project/out/model", "project/images", path := f"project/{FILE}")
    if request.param == "with absolute paths only":
        stored = dict(np.load(path))
        source = json.loads(str(stored["source"]))
        del stored["file_states"], source["file"]
        np.savez(path, **stored | {"source": json.dumps(source)})


def places(file):
    features = read_features(file)
    found = Path(features.data.data), features.model
    return [path.relative_to(Path.cwd()).as_posix() for path in found]


@pytest.mark.usefixtures("project")
def test_a_copied_or_moved_project_has_its_own_images_and_model():
    for copy in "copy", "deep/er/project", "project/backup":
        shutil.copytree("project", copy)
        Path(copy, "images/0.bmp").unlink()
        save(f"{copy}/images/1.bmp", picture(20, 20, 99))
        assert places(f"{copy}/{FILE}") == [f"{copy}/images", f"{copy}/out/model/1"]
    assert places(f"project/{FILE}") == ["project/images", "project/out/model/1"]
    assert (Pixels(read_features(f"copy/{FILE}")).intensities(1) == picture(20, 20, 99)).all()

    Path("project").rename("moved")
    assert places(f"moved/{FILE}") == ["moved/images", "moved/out/model/1"]
    write_images("project/images", 50)
    assert places(f"moved/{FILE}")[0] == "moved/images"


@pytest.mark.usefixtures("project")
def test_a_file_moved_alone_keeps_its_images_though_others_have_their_names():
    write_images("other/images", 50)
    Path("other/out").mkdir()
    Path(f"project/{FILE}").rename(f"other/{FILE}")
    assert places(f"other/{FILE}") == ["project/images", "project/out/model/1"]


@pytest.mark.usefixtures("project")
def test_a_file_that_stayed_is_not_drawn_to_a_selection_of_its_images():
    shutil.copytree("project/images", "project/out/images")
    Path("project/out/images/0.bmp").unlink()
    assert places(f"project/{FILE}")[0] == "project/images"


def test_an_array_file_and_a_renamed_folder_that_holds_the_features(export):
    model = load(export)
    write_images("project")
    np.savez("project/set.npz", images=pictures(5, 12, 16))
    embed(model, "project", "project/out/folder.npz")
    embed(model, "project/set.npz", "project/out/set.npz")
    shutil.copytree("project", "copy")
    assert read_features("copy/out/folder.npz").data.data == str(Path("copy").resolve())
    features = read_features("copy/out/set.npz")
    assert features.data.data == str(Path("copy/set.npz").resolve())
    np.savez("copy/set.npz", images=pictures(5, 12, 16)[[0, 1, 2, 4, 3]])
    assert warn_of_changed_images(features) == ["3", "4"]


@pytest.mark.usefixtures("project")
def test_swapped_images_are_named_but_not_touched_added_or_absent_ones(caplog):
    images, features = Path("project/images"), read_features(f"project/{FILE}")
    (images / "0.bmp").touch()
    (images / "1.bmp").unlink()
    save(images / "new.bmp", picture())
    save(images / "2.bmp", picture(20, 20, 2), dpi=(300, 300))
    assert warn_of_changed_images(features) == [] and not caplog.records

    for old, new in ("3", "x"), ("4", "3"), ("x", "4"):
        (images / f"{old}.bmp").rename(images / f"{new}.bmp")
    assert warn_of_changed_images(features) == ["3.bmp", "4.bmp"]
    assert "2 images have changed since the features were computed (3.bmp, 4.bmp)" in caplog.text
    images.rename("elsewhere")
    assert warn_of_changed_images(features) == []
    assert warn_of_changed_images(features, "elsewhere") == ["3.bmp", "4.bmp"]


def test_checking_an_unchanged_copy_loads_no_tensorflow(export):
    write_images("project/images")
    embed(export, "project/images", f"project/{FILE}")
    shutil.copytree("project", "copy", copy_function=shutil.copyfile)
    program = (
        "from tf_equivariant.features import files, source_images;"
        f"print(source_images.warn_of_changed_images(files.read_features('copy/{FILE}')))"
    )
    done, imported = run_listing_imports("-c", program)
    assert done.stdout == "[]\n" and "tensorflow" not in imported


def test_shards_keep_their_digests_and_embedding_again_reads_only_new_files(export, monkeypatch):
    model = load(export)
    write_images("images")
    for shard in 1, 2:
        embed(model, "images", f"{shard}.npz", shard=f"{shard}/2")
    embed(model, "images", "all.npz")
    merged, whole = read_features(["2.npz", "1.npz"]), read_features("all.npz")
    assert len(set(whole.digests)) == 8 and (merged.digests == whole.digests).all()
    assert (merged.file_states == whole.file_states).all()

    read = []
    monkeypatch.setattr(provenance, "file_checksum", lambda path: read.append(path) or 0)
    save("images/new.bmp", picture())
    embed(model, "images", "all.npz")
    assert read == ["images/new.bmp"]
