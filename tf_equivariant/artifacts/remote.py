"""A client of TF Serving's Predict API, by REST and by gRPC."""

import json
import re
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import requests

from tf_equivariant.artifacts.manifest import Manifest
from tf_equivariant.errors import UserError

Arrays = dict[str, np.ndarray]

_URL = re.compile(
    r"(?P<scheme>https?|grpcs?)://(?P<host>[^/]+)(?P<prefix>/.*)?/v1/models/(?P<name>[^/:]+)"
    r"(/versions/(?P<version>\d+))?(:predict)?/?"
)
_PAUSES = (0.5, 1.0, 2.0)  # Seconds before each retry.
# With one output, a REST answer leaves out its name.
_ONLY_OUTPUT = {"transform": "images", "decode_transformation": "matrix", "manifest": "manifest"}


class _Passing(Exception):
    """A failure that another try may not meet."""


def connect(url: str, timeout: float) -> tuple[Manifest, Callable[[str, Arrays], Arrays]]:
    """Returns the served model's manifest, and a function that calls its signatures.

    The version is pinned, so a new export cannot put two models' features in one file.
    """
    if not (parts := _URL.fullmatch(url)):
        raise UserError(
            f"{url} is not a TF Serving endpoint; write http://HOST:8501/v1/models/NAME "
            "or grpc://HOST:8500/v1/models/NAME"
        )
    server = (_Rest if parts["scheme"].startswith("http") else _Grpc)(parts, timeout)

    def retried(request: Callable[[], Any]) -> Any:
        for pause in (0, *_PAUSES):
            time.sleep(pause)
            try:
                return request()
            except _Passing as error:
                reason = str(error)
        raise UserError(f"{url} failed {len(_PAUSES) + 1} times ({reason}); is the server up?")

    version = int(parts["version"] or retried(server.newest_version))

    def call(signature: str, inputs: Arrays) -> Arrays:
        return retried(lambda: server.predict(version, signature, inputs))

    answer = call("manifest", {"query": np.array([""], object)})["manifest"][0]
    return Manifest.from_json(json.loads(answer), url), call


class _Rest:
    def __init__(self, parts: re.Match[str], timeout: float) -> None:
        self.url = "{scheme}://{host}{prefix}/v1/models/{name}".format_map(parts.groupdict(""))
        self.timeout = timeout
        self.session = requests.Session()

    def newest_version(self) -> int:
        statuses = self._send("GET", self.url, "model_version_status")
        ready = [int(each["version"]) for each in statuses if each["state"] == "AVAILABLE"]
        if not ready:
            raise _Passing("no version is loaded")
        return max(ready)

    def predict(self, version: int, signature: str, inputs: Arrays) -> Arrays:
        body = {"signature_name": signature, "inputs": {k: v.tolist() for k, v in inputs.items()}}
        outputs = self._send("POST", f"{self.url}/versions/{version}:predict", "outputs", body)
        if not isinstance(outputs, dict):
            outputs = {_ONLY_OUTPUT.get(signature, "features"): outputs}
        types = {"images": np.uint8, "manifest": object}
        return {name: np.array(v, types.get(name, np.float32)) for name, v in outputs.items()}

    def _send(self, verb: str, url: str, key: str, body: Any = None) -> Any:
        try:
            response = self.session.request(verb, url, json=body, timeout=self.timeout)
        except requests.Timeout as error:
            raise _Passing(f"no answer in {self.timeout:g} s") from error
        except requests.RequestException as error:
            raise _Passing("the connection failed") from error
        if response.status_code in (429, 502, 503, 504):
            raise _Passing(f"HTTP {response.status_code}")
        try:
            return response.json()[key]
        except (ValueError, KeyError, TypeError) as error:
            said = response.text[:300]
            raise UserError(f"{url} answered HTTP {response.status_code}: {said}") from error


class _Grpc:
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
        else:
            channel = grpc.insecure_channel(parts["host"], options)
        self.stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)

    def newest_version(self) -> int:
        # An answer names the version that gave it.
        answer = self._send(None, "manifest", {"query": np.array([""], object)})
        return answer.model_spec.version.value

    def predict(self, version: int, signature: str, inputs: Arrays) -> Arrays:
        import tensorflow as tf

        outputs = self._send(version, signature, inputs).outputs
        return {name: tf.make_ndarray(tensor) for name, tensor in outputs.items()}

    def _send(self, version: int | None, signature: str, inputs: Arrays) -> Any:
        import grpc
        import tensorflow as tf
        from tensorflow_serving.apis import predict_pb2

        request = predict_pb2.PredictRequest()
        request.model_spec.name, request.model_spec.signature_name = self.name, signature
        if version is not None:
            request.model_spec.version.value = version
        for name, values in inputs.items():
            request.inputs[name].CopyFrom(tf.make_tensor_proto(values))
        try:
            return self.stub.Predict(request, timeout=self.timeout)
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise _Passing(error.code().name) from error
            raise UserError(
                f"the server answered {error.code().name}: {error.details()}"
            ) from error
