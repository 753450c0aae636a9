"""Hugging Face's client against a stand-in for its hub, on loopback."""

import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tests.helpers import python

FILES = {"config.json": b'{"model_type": "dinov2"}', "model.safetensors": bytes(3_000_000)}
PROGRAM = """
import logging, sys
from tf_equivariant import UserError, hub
logging.getLogger("tf_equivariant").setLevel("INFO")
logging.getLogger("tf_equivariant").addHandler(logging.StreamHandler(sys.stdout))
for name in sys.argv[1:]:
    try:
        print(sorted(path.name for path in hub.fetch(name).iterdir()))
    except UserError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        body = FILES.get(self.path.removeprefix("/lab/tiny/resolve/main/"))
        if self.path == "/api/models/lab/tiny":
            about = {"siblings": [{"rfilename": name} for name in FILES]}
            body = json.dumps({"id": "lab/tiny", "cardData": {"license": "mit"}, **about}).encode()
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", len(body or b""))
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        return body or b""


def test_the_first_use_is_announced_and_later_ones_need_no_network():
    def fetch(*names):
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        hub |= {"HF_HOME": str(Path("home").resolve()), "HF_HUB_DISABLE_TELEMETRY": "1"}
        usual = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        command = python("-c", PROGRAM, *names)
        return subprocess.check_output(command, env=usual | hub, text=True, timeout=60).splitlines()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        notice, files, unknown = fetch("lab/tiny", "lab/other")
        server.shutdown()
    assert "lab/tiny (3 MB, licence mit)" in notice and files == str(sorted(FILES))
    assert "no such public model" in unknown
    cached, offline = fetch("lab/tiny", "lab/other")
    assert cached == files and "cannot be reached; --pretrained none" in offline
