"""Writes TF Serving's configuration for an export, and the commands that start the server."""

import os
import re
import shlex
from pathlib import Path
from urllib.parse import quote

from google.protobuf.text_encoding import CEscape

from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard, real
from tf_equivariant.core.storage import staged
from tf_equivariant.exports.manifest import find_version, read_manifest

# The first release that decodes WebP, which `encode_bytes` holds. `.ci/serving-floor` checks it.
OLDEST_SERVER = "2.20.0"

_MODELS = """model_config_list {{
  config {{
    name: "{name}"
    base_path: "{base}"
    model_platform: "tensorflow"
    model_version_policy {{ {policy} }}
  }}
}}
"""
# `pad_variable_length_inputs` must stay off, since a padded image has other features.
_BATCHING = """max_batch_size {{ value: {size} }}
batch_timeout_micros {{ value: 2000 }}
max_enqueued_batches {{ value: 64 }}
"""


def write_serving_config(model: Path, out: Path, name: str | None = None) -> dict[str, str]:
    """Writes `models.config` and `batching.config` in `out`; returns the commands and their URLs.

    An export folder is served at its newest versions, and one version is served alone.
    """
    version = real(find_version(model))
    base, out, image = version.parent, real(out), read_manifest(version).image
    if not version.name.isdecimal():
        raise UserError(f"TF Serving needs a folder named by an integer; move {version} to NAME/1")
    name = name or re.sub(r"[^\w.-]+", "_", base.name, flags=re.ASCII)
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise UserError(f"--name {name!r} goes in a URL; use letters, digits, '.', '-' and '_'")

    # Two versions are served, so that a client pinned to one can finish when the next arrives.
    policy = "latest { num_versions: 2 }"
    if version == real(model):
        policy = f"specific {{ versions: {int(version.name)} }}"
    texts = {
        "models.config": _MODELS.format(
            name=name, base=CEscape(os.fsencode(base), False), policy=policy
        ),
        "batching.config": _BATCHING.format(size=image.batch_size),
    }
    for file in texts:
        Guard().chosen(out / file)
    for file, text in texts.items():
        with staged(out / file) as partial:
            partial.write_text(text, newline="\n")

    # Batching stays off: in a shared batch, one client's bad file fails the others' requests.
    config_flag = f"--model_config_file={out / 'models.config'}"
    # The server's ports listen on every interface, and no flag binds them to loopback.
    socket = out / "grpc.sock"
    server = ["tensorflow_model_server", "--port=0", f"--grpc_socket_path={socket}", config_flag]
    # Without a terminal it ignores Ctrl-C, and the image is built for no other processor.
    docker = ["docker", "run", "--rm", "-t", "--platform", "linux/amd64"]
    docker += ["-p", "127.0.0.1:8500:8500", "-p", "127.0.0.1:8501:8501"]
    # The folders are mounted at their own paths, so that one configuration serves both commands.
    docker += [word for path in dict.fromkeys([base, out]) for word in ("-v", f"{path}:{path}:ro")]
    return {
        "server": shlex.join(server),
        "server_url": f"unix://{quote(os.fsencode(socket))}/v1/models/{name}",
        "docker": shlex.join([*docker, f"tensorflow/serving:{OLDEST_SERVER}", config_flag]),
        "url": f"http://localhost:8501/v1/models/{name}",
    }
