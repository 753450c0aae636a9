"""Hugging Face's client against a stand-in for its hub, on loopback."""

import hashlib
import json
import os
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tests.helpers import python

COMMIT = "a" * 40
PLAIN = {"config.json": b'{"model_type": "dinov2"}', "model.safetensors": bytes(3_000_000)}
MODELS = {
    "tiny": PLAIN,
    "gated": PLAIN,
    "whole": PLAIN | {"preprocessor_config.json": b"{}"},
    "sharded": {
        "config.json": PLAIN["config.json"],
        "model.safetensors.index.json": json.dumps(
            {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
        ).encode(),
        "1.safetensors": bytes(1_000_000),
        "2.safetensors": bytes(4_000_000),
    },
}
PROGRAM = """
import logging, sys
from tf_equivariant import UserError
from tf_equivariant.core import hub
logging.getLogger("tf_equivariant").setLevel("INFO")
logging.getLogger("tf_equivariant").addHandler(logging.StreamHandler(sys.stdout))
for name in sys.argv[1:]:
    try:
        folder, revision = hub.fetch(name)
        print(revision, sorted(path.name for path in folder.iterdir()))
    except UserError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        name, file = re.match(r".*/lab/(\w+)(?:/resolve/\w+/(.+))?", self.path).groups()
        files, status, error = MODELS.get(name, {}), 200, None
        about = {"id": f"lab/{name}", "cardData": {"license": "mit"}}
        about["siblings"] = [{"rfilename": each} for each in files]
        body = files.get(file, b"") if file else json.dumps(about).encode()
        if not files:
            status, error = 404, "RepoNotFound"
        elif file and name == "gated":
            status, error = 401, "GatedRepo"
        elif not body:
            status, error = 404, "EntryNotFound"
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        return body


def test_the_first_use_is_announced_and_later_ones_need_no_network():
    def fetch(*names):
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        hub |= {"HF_HOME": str(Path("home").resolve()), "HF_HUB_DISABLE_TELEMETRY": "1"}
        usual = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        command = python("-c", PROGRAM, *(f"lab/{name}" for name in names))
        return subprocess.check_output(command, env=usual | hub, text=True, timeout=60).splitlines()

    listed = {name: f"{COMMIT} {sorted(files)}" for name, files in MODELS.items()}
    preprocessing = Path(f"home/hub/models--lab--whole/snapshots/{COMMIT}/preprocessor_config.json")
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        lines = fetch("tiny", "sharded", "whole", "other", "gated")
        # As when another program has fetched only the weights.
        preprocessing.unlink()
        assert fetch("whole") == [listed["whole"]]
        server.shutdown()
    assert "lab/tiny (3 MB, licence mit)" in lines[0] and "lab/sharded (5 MB" in lines[2]
    assert lines[1:6:2] == [listed["tiny"], listed["sharded"], listed["whole"]]
    assert "no such public model" in lines[6] and "is gated; accept its terms" in lines[7]

    preprocessing.unlink()
    *cached, unknown, partial = fetch("tiny", f"sharded@{COMMIT}", "other", "whole")
    assert cached == [listed["tiny"], listed["sharded"]]
    assert "cannot be reached; --pretrained none" in unknown and "cannot be reached" in partial
