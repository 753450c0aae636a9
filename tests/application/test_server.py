"""The application's server, through HTTP."""

import base64
import shutil
import signal
import socket
import tarfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests
from PIL import Image

from tests.application.serving import IDS, KINDS, VALUES, Client, on_disk, served, write_project
from tests.helpers import ROOT, read_csv, refusal
from tf_equivariant import UserError, classify, cluster, embed


@pytest.fixture
def project(once):
    shutil.copytree(once("application", write_project), ".", dirs_exist_ok=True)


@pytest.fixture
def client(project):
    client = Client()
    yield client
    client.project.edition.predictions.close()


def test_every_route_needs_the_token_and_its_own_host_and_origin(client):
    rules = client.http.application.url_map.iter_rules()
    for path, method in (
        (x.rule.replace("<int:row>", "0"), min(x.methods - {"OPTIONS"})) for x in rules
    ):
        for query, headers in [
            ({}, {}),
            ({"token": "é" + client.gate.token[1:]}, {}),
            (client.query, {"Host": "localhost.example:80"}),
            (client.query, {"Origin": "http://localhost:1"}),
            (client.query, {"Origin": "null"}),
        ]:
            found = client.http.open(path, method=method, query_string=query, headers=headers)
            assert found.status_code == 403, (path, query, headers)
    # An SSH tunnel may have another port at its near end.
    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert client.get("/", tunnel).status_code == 200


def test_nothing_is_served_but_the_sets_own_images(client):
    for path in (
        "/labels.csv",
        "/static/x",
        "/originals/../../f.npz",
        "/originals/270",
        "/thumbnails/-1",
    ):
        assert client.get(path).status_code == 404, path
    assert client.get("/thumbnails/0", edition="another").status_code == 409
    shutil.copy("photos/0.png", "secret.png")
    ids = ["../secret.png", str(Path("secret.png").resolve()), *IDS[2:]]
    cluster({"features": VALUES, "ids": ids}, "other", 3, data="photos")
    other = Client("other")
    assert [other.get(f"/originals/{row}").status_code for row in range(3)] == [404, 404, 200]


def test_an_original_has_every_pixel_at_any_contrast(client):
    assert (client.picture("/originals/0") == np.full((30, 40, 3), (255, 0, 0))).all()
    deep, ramp = f"/originals/{len(IDS) - 1}", np.arange(1_200).reshape(30, 40)
    wanted = {
        "width": 40,
        "height": 30,
        "channels": 3,
        "type": "uint16",
        "least": 0,
        "greatest": 3_597,
    }
    assert client.get(f"{deep}/facts").json == wanted
    shown = client.picture(deep, channel=2, black=300, white=555)
    assert (shown == (3 * ramp - 300).clip(0, 255)[..., None]).all()
    assert client.picture(deep, auto=True).max((0, 1)).tolist() == [255, 0, 255]
    assert client.get(deep, black="nan").status_code == 400


def test_a_change_that_is_sent_twice_is_applied_once(client):
    client.label(IDS[:2], "a", key="0123456789ab")
    assert "replacing 1 “a”" in client.label(IDS[:1], "b", "single").json["outcome"]
    assert (
        client.label(IDS[:2], "a", key="0123456789ab").json["outcome"] == "Labelled 2 images “a”."
    )
    assert on_disk() == {IDS[0]: "b", IDS[1]: "a"}


def test_bulk_labels_spare_those_that_the_page_had_not_heard_of(client):
    client.label(IDS[:1], "mine", "single")
    client.label(IDS[:3], "first", "cluster")
    assert (
        "Left 2.png as another tab" in client.label(IDS[2:4], "MINE.", "accepted").json["outcome"]
    )
    client.label(IDS[:5], "second", "cluster", replaces=["first"])
    assert [*map(on_disk().get, IDS[:5])] == ["mine", "second", "second", "mine", "second"]


def test_a_change_that_has_waited_does_not_overrule_a_later_one_from_elsewhere(client):
    seen = client.get("/state").json["news"]["version"]
    client.label(IDS[:1], "later", "single")
    client.label(IDS[1:2], "first", "single", key="aaaaaa01", seen=seen)
    client.label(IDS[:2], "second", key="aaaaaa02", seen=seen)
    assert on_disk() == {IDS[0]: "later", IDS[1]: "second"}


def test_an_older_report_adds_its_own_labels_and_undoes_no_later_work(client):
    client.label(IDS[:3], "old")
    client.post("rename", old="old", label="new")
    table = b"id,label\n0.png,old\n1.png,theirs\n5.png,theirs"
    found = client.post("load", name="l.csv", content=base64.b64encode(table).decode())
    assert "changed here are skipped: 1" in found.json["outcome"]
    assert on_disk() == {IDS[0]: "new", IDS[1]: "theirs", IDS[2]: "new", IDS[5]: "theirs"}


def test_bad_requests_change_nothing(client):
    for found in (
        client.label(IDS[:1], "NA"),
        client.label(IDS[:1], "x" * 501),
        client.label([3], "a"),
        client.label(IDS[:1], "a", "unknown"),
        client.post("undo", undone="absent"),
        client.post(
            "load", name="l.csv", content=base64.b64encode(b"id,label\nother.png,a").decode()
        ),
        client.http.post("/changes", query_string=client.query, data=b"\xff"),
    ):
        assert found.status_code == 400, found.text
    assert not client.project.store.history.changes


def test_a_new_clustering_keeps_every_label_and_is_named_by_them(client):
    client.label(IDS[230:260], "green", "cluster")
    client.label(IDS[:1], "mine", "single")
    rows = np.arange(1, len(IDS))[::-1]
    features = {"features": VALUES[rows], "ids": np.array(IDS)[rows]}
    found = cluster(features, "out", 3, labels={IDS[1]: "given"}, data="photos")
    assert found["names"] == ["", "green", ""] and client.get("/state").json["isOutdated"]
    # The page that is still open names its images by id.
    client.label(IDS[2:3], "late", "single")
    wanted = dict.fromkeys(IDS[230:260], "green") | {
        IDS[0]: "mine",
        IDS[1]: "given",
        IDS[2]: "late",
    }
    assert on_disk() == wanted
    client.label(IDS[1:2], "", "selection")
    cluster("f.npz", "out", 3, labels="out/labels.csv")
    assert on_disk().keys() == wanted.keys() - {IDS[1]}


def test_labels_do_not_pass_to_other_images_with_the_same_names(export, shapes):
    shutil.copytree(shapes, "photos")
    cluster(embed(export, "photos"), "out", 3)
    Client().label(["bar/bar00.png"], "a")
    for file in Path("photos").glob("*/*"):
        Image.open(file).rotate(90).save(file)
    with pytest.raises(UserError, match="other images with the same names"):
        cluster(embed(export, "photos"), "out", 3)


def test_classify_keeps_labels_given_in_bulk_and_scores_nothing_by_them(client):
    for kind in range(3):
        client.label([*np.array(IDS)[kind == KINDS][::2]], str(kind), "accepted")
    client.label(IDS[:2], "0", "single")
    found = classify("f.npz", labels="out/labels.csv")
    assert "in bulk" in found["no_accuracy_because"] and found["given"] == {
        "0": 116,
        "1": 15,
        "2": 5,
    }
    assert found["recall"] == {"0": 1, "1": None, "2": None}


def test_an_earlier_releases_folders_open_with_their_labels():
    with tarfile.open(ROOT / "tests/fixtures/format-2-kinds.tar.xz") as archive:
        archive.extractall(filter="data")
    assert Client("project/explored").get("/thumbnails/0").status_code == 200
    assert "give --features" in refusal("label", "project/clusters")
    Client("project/clusters", features="project/explored/features.npz")
    given, found = (read_csv(f"project/{name}labels.csv") for name in ("", "clusters/"))
    assert {x["id"]: x["label"] for x in found} == {x["id"]: x["label"] for x in given}


def test_mistakes_are_refused_in_one_line(project):
    assert "holds no clusters" in refusal("label", "photos")
    assert "no such file" in refusal("label", "out", "--data", "./absent")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refusal("label", "out", "--port", taken.getsockname()[1])


@pytest.mark.slow
def test_the_command_opens_a_browser_listens_on_loopback_and_loads_no_tensorflow(project):
    Path("browser").write_text('#!/bin/sh\necho "$1" >opening && mv opening opened\n')
    Path("browser").chmod(0o755)
    with served("--port", 0, BROWSER=str(Path("browser").resolve())) as server:
        while not Path("opened").exists():
            time.sleep(0.05)
        opened, process = Path("opened").read_text().strip(), psutil.Process(server.process.pid)
        assert requests.get(opened, timeout=30).url == server.url
        assert requests.get(opened, timeout=30).status_code == 403
        assert {each.laddr.ip for each in process.net_connections()} == {"127.0.0.1"}
        assert not any("/tensorflow/" in each.path for each in process.memory_maps())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
