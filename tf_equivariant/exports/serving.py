"""TF Serving: the configuration that serves an export, and a client of its Predict API.

`write_serving_config` sets up the server. `connect` calls it by REST or gRPC, for `load(URL)`.
"""

import base64
import json
import os
import re
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import requests
from google.protobuf.text_encoding import CEscape

from tf_equivariant.core.description import MANIFEST_SIGNATURE, Signature
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard, real
from tf_equivariant.core.storage import staged
from tf_equivariant.exports.manifest import Manifest, find_version, parse_manifest, read_manifest

Arrays = dict[str, np.ndarray]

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

_URL = re.compile(
    r"(?P<scheme>https?|grpcs?|unix)://(?P<host>[^/]*)(?P<prefix>/.*)?/v1/models/(?P<name>[^/:]+)"
    r"(/versions/(?P<version>\d+)|/labels/(?P<label>\w+))?(:predict)?/?"
)
# Seconds before each retry. They double, to give a busy server time to recover.
_PAUSES = (0.5, 1.0, 2.0)
_JSON = {"Content-Type": "application/json"}
# The `manifest` signature ignores its input, but must be given one.
_QUERY = {"query": np.array([""], object)}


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


class _TransientError(Exception):
    """A failure that may not recur, so the request is worth retrying."""


def connect(url: str, timeout: float) -> tuple[Manifest, Callable[[str, Arrays], Arrays]]:
    """Returns the served model's manifest, and a function that calls its signatures.

    The version is pinned, so a new export cannot put two models' features in one file.
    """
    parts = _URL.fullmatch(url)
    if not parts or not parts["prefix" if parts["scheme"] == "unix" else "host"]:
        raise UserError(
            f"{url} is not a TF Serving endpoint; write http://HOST:8501/v1/models/NAME, "
            "grpc://HOST:8500/v1/models/NAME or unix:///PATH/grpc.sock/v1/models/NAME"
        )
    server = (_RestClient if parts["scheme"].startswith("http") else _GrpcClient)(parts, timeout)

    def retried(request: Callable[[], Any]) -> Any:
        for pause in (0, *_PAUSES):
            time.sleep(pause)
            try:
                return request()
            except _TransientError as error:
                reason = str(error)
        raise UserError(f"{url} failed {len(_PAUSES) + 1} times ({reason}); is the server up?")

    version = int(parts["version"] or retried(lambda: server.find_version(parts["label"])))
    answer = retried(lambda: server.predict(version, "manifest", MANIFEST_SIGNATURE, _QUERY))
    manifest = parse_manifest(json.loads(answer["manifest"][0]), url)

    def call(name: str, inputs: Arrays) -> Arrays:
        signature = manifest.description.signatures[name]
        return retried(lambda: server.predict(version, name, signature, inputs))

    return manifest, call


class _RestClient:
    def __init__(self, parts: re.Match[str], timeout: float) -> None:
        self.url = "{scheme}://{host}{prefix}/v1/models/{name}".format_map(parts.groupdict(""))
        self.timeout = timeout
        self.session = requests.Session()

    def find_version(self, label: str | None) -> int:
        """Returns the version that has the label, or else the newest."""
        statuses = self._send("GET", self.url, "model_version_status")
        ready = [int(each["version"]) for each in statuses if each["state"] == "AVAILABLE"]
        # Neither a status nor an answer says which version a label means, but a manifest does.
        wanted = label and self._post(f"labels/{label}", "manifest", _QUERY)
        for version in sorted(ready, reverse=True):
            if not label or self._post(f"versions/{version}", "manifest", _QUERY) == wanted:
                return version
        raise _TransientError("no version is loaded")

    def predict(self, version: int, name: str, signature: Signature, inputs: Arrays) -> Arrays:
        outputs = self._post(f"versions/{version}", name, inputs)
        if not isinstance(outputs, dict):  # The name of a lone output is left out.
            outputs = dict.fromkeys(signature.outputs, outputs)
        return {
            key: np.array(outputs[key], object if kind == "string" else kind)
            for key, kind in signature.outputs.items()
        }

    def _post(self, which: str, name: str, inputs: Arrays) -> Any:
        body = {"signature_name": name, "inputs": {k: v.tolist() for k, v in inputs.items()}}
        # The JSON encoder of `requests` refuses NaN, which TF Serving takes.
        text = json.dumps(body, default=lambda raw: {"b64": base64.b64encode(raw).decode()})
        return self._send("POST", f"{self.url}/{which}:predict", "outputs", text)

    def _send(self, verb: str, url: str, key: str, body: str | None = None) -> Any:
        try:
            response = self.session.request(
                verb, url, data=body, headers=_JSON, timeout=self.timeout
            )
        except requests.Timeout as error:
            raise _TransientError(f"no answer in {self.timeout:g} s") from error
        except requests.RequestException as error:
            raise _TransientError("the connection failed") from error
        if response.status_code in (429, 502, 503, 504):
            raise _TransientError(f"HTTP {response.status_code}")
        try:
            return response.json()[key]
        except (ValueError, KeyError, TypeError) as error:
            excerpt = response.text[:300]
            raise UserError(f"{url} answered HTTP {response.status_code}: {excerpt}") from error


class _GrpcClient:
    def __init__(self, parts: re.Match[str], timeout: float) -> None:
        try:
            import grpc
            from tensorflow_serving.apis import prediction_service_pb2_grpc
        except ImportError as error:
            raise UserError(
                "gRPC needs the 'grpc' extra: pip install '.[grpc]' in the project's folder"
            ) from error
        self.name, self.timeout = parts["name"], timeout
        # The default of 4 MB is less than one batch of feature maps.
        options = [("grpc.max_receive_message_length", -1)]
        if parts["scheme"] == "grpcs":
            channel = grpc.secure_channel(parts["host"], grpc.ssl_channel_credentials(), options)
        elif parts["scheme"] == "unix":
            channel = grpc.insecure_channel(f"unix://{parts['prefix']}", options)
        else:
            channel = grpc.insecure_channel(parts["host"], options)
        self.stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)

    def find_version(self, label: str | None) -> int:
        # An answer names the version that gave it.
        return self._send({"version_label": label}, "manifest", _QUERY).model_spec.version.value

    def predict(self, version: int, name: str, signature: Signature, inputs: Arrays) -> Arrays:
        import tensorflow as tf

        outputs = self._send({"version": {"value": version}}, name, inputs).outputs
        return {key: tf.make_ndarray(outputs[key]) for key in signature.outputs}

    def _send(self, which: dict[str, Any], signature: str, inputs: Arrays) -> Any:
        import grpc
        import tensorflow as tf
        from tensorflow_serving.apis import predict_pb2

        spec = {"name": self.name, "signature_name": signature, **which}
        request = predict_pb2.PredictRequest(model_spec=spec)
        for name, values in inputs.items():
            request.inputs[name].CopyFrom(tf.make_tensor_proto(values))
        try:
            return self.stub.Predict(request, timeout=self.timeout)
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise _TransientError(error.code().name) from error
            raise UserError(
                f"the server answered {error.code().name}: {error.details()}"
            ) from error
