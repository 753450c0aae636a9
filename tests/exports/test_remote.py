"""The client against stand-ins that follow TF Serving's `api_rest.md` and its own protos."""

import base64
import functools
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from tempfile import TemporaryDirectory
from urllib.parse import quote

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from tests.helpers import pictures, save
from tf_equivariant import UserError, embed, load
from tf_equivariant.exports import serving

_load = functools.cache(tf.saved_model.load)


class Served:
    """One model called "m". `troubles` are met in turn by the next requests."""

    def __init__(self, version):
        self.saved = _load(str(version))
        self.labels, self.others = {"stable": 3}, {}
        self.versions, self.troubles, self.asked = [3, 7], [], []

    def predict(self, name, version, signature, inputs):
        trouble = self.troubles.pop(0) if self.troubles else None
        if trouble == "slow":
            time.sleep(1.5)
        if trouble == "busy":
            raise BlockingIOError
        if name != "m" or version not in (None, *self.versions):
            raise LookupError
        self.asked.append((version, len(next(iter(inputs.values())))))
        function = self.others.get(version, self.saved).signatures[signature]
        specs = function.structured_input_signature[1]
        outputs = function(**{k: tf.constant(v, specs[k].dtype) for k, v in inputs.items()})
        return {key: tensor.numpy() for key, tensor in outputs.items()}


def serve_rest(served):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/v1/models/m":
                return self.answer(404, {"error": "Servable not found"})
            states = {**dict.fromkeys(served.versions, "AVAILABLE"), 99: "LOADING"}
            statuses = [{"version": str(n), "state": state} for n, state in states.items()]
            return self.answer(200, {"model_version_status": statuses})

        def do_POST(self):
            pattern = r"/v1/models/(\w+)/(?:versions/(\d+)|labels/(\w+)):predict"
            name, version, label = re.fullmatch(pattern, self.path).groups()
            version = version or served.labels.get(label, 0)
            body = json.loads(
                self.rfile.read(int(self.headers["Content-Length"])),
                object_hook=lambda each: base64.b64decode(each["b64"]) if "b64" in each else each,
            )
            try:
                outputs = served.predict(name, int(version), body["signature_name"], body["inputs"])
            except BlockingIOError:
                return self.answer(503, {"error": "The batch scheduling queue is full"})
            except LookupError:
                return self.answer(404, {"error": "Servable not found"})
            lists = {key: array.tolist() for key, array in outputs.items()}
            return self.answer(200, {"outputs": lists.popitem()[1] if len(lists) == 1 else lists})

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body, default=bytes.decode).encode())

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}", lambda: (
        server.shutdown(),
        server.server_close(),
    )


def serve_grpc(served, address="127.0.0.1:0"):
    class Servicer(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):
            spec = request.model_spec
            version = spec.version.value if spec.HasField("version") else None
            if spec.HasField("version_label"):
                version = served.labels.get(spec.version_label, 0)
            inputs = {key: tf.make_ndarray(tensor) for key, tensor in request.inputs.items()}
            try:
                outputs = served.predict(spec.name, version, spec.signature_name, inputs)
            except BlockingIOError:
                context.abort(grpc.StatusCode.UNAVAILABLE, "The batch scheduling queue is full")
            except LookupError:
                context.abort(grpc.StatusCode.NOT_FOUND, "Servable not found")
            response = predict_pb2.PredictResponse(
                outputs={key: tf.make_tensor_proto(array) for key, array in outputs.items()}
            )
            response.model_spec.version.value = version or max(served.versions)
            return response

    server = grpc.server(ThreadPoolExecutor(4))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Servicer(), server)
    port = server.add_insecure_port(address)
    server.start()
    return f"grpc://127.0.0.1:{port}", lambda: server.stop(None).wait()


@pytest.fixture(params=[serve_rest, serve_grpc])
def served(request, trained, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(serving, "_PAUSES", (0, 0, 0))
    served = Served(trained("aeae") / "export" / "1")
    host, served.stop = request.param(served)
    served.url = f"{host}/v1/models/m"
    yield served
    served.stop()


@pytest.mark.slow
def test_an_endpoint_answers_as_the_folder_does(served, trained):
    there, here = load(served.url), load(trained("aeae") / "export")
    images = pictures(2, 20, 20)
    content, nan = save("x.png", images[0]).read_bytes(), np.full((2, 5), np.nan)
    assert there.manifest == here.manifest
    for use in (
        lambda model: model.encode(images),
        lambda model: model.feature_maps(images)["pose"],
        lambda model: model.decode_transformation(images, images[::-1])["matrix"],
        lambda model: model.transform(images, [5, 0, 0, 1, 0]),
        lambda model: model.run("encode_bytes", image_bytes=[content] * 2)["features"],
        lambda model: model.run("encode_transformed", images=images, parameters=nan)["features"],
    ):
        np.testing.assert_array_equal(use(there), use(here), strict=True)


def test_a_unix_socket_is_reached_by_its_quoted_path(trained):
    with TemporaryDirectory(prefix="a b ") as folder:  # A socket's path must be short.
        address = f"unix://{quote(folder)}/grpc.sock"
        _, stop = serve_grpc(Served(trained("aeae") / "export" / "1"), address)
        try:
            assert load(f"{address}/v1/models/m").manifest.method == "aeae"
        finally:
            stop()


def test_embed_sends_batches_to_one_pinned_version(served):
    model = load(served.url)
    served.versions.append(8)
    served.asked.clear()
    assert embed(model, "digits", "features.npz")["images"] == 1_797
    assert served.asked == [(7, 512)] * 3 + [(7, 261)]
    load(f"{served.url}/versions/3")
    assert served.asked[-1] == (3, 1)


@pytest.mark.slow
def test_a_label_is_pinned_to_its_version_and_a_lone_output_keeps_its_name(served, trained):
    served.others[3] = _load(str(trained("supervised") / "export" / "1"))
    model = load(f"{served.url}/labels/stable")
    served.labels["stable"] = 7
    found = model.run("class_probabilities", images=pictures(2, 8, 8))
    assert found["probabilities"].shape == (2, 3) and served.asked[-1] == (3, 2)


def test_passing_failures_are_retried_a_few_times(served):
    model, images = load(served.url, timeout=1), pictures(1, 12, 16)
    served.troubles = ["busy", "slow", "busy"]
    assert len(model.encode(images)) == 1 and not served.troubles
    served.troubles = ["busy"] * 5
    with pytest.raises(UserError, match="failed 4 times"):
        model.encode(images)
    assert served.troubles == ["busy"]


def test_lasting_failures_are_named(served):
    for url in f"{served.url}x", f"{served.url}/versions/5", f"{served.url}/labels/no":
        with pytest.raises(UserError, match="Servable not found"):
            load(url)
    with pytest.raises(UserError, match="not a TF Serving endpoint"):
        load(served.url.removesuffix("/v1/models/m"))
    served.stop()
    with pytest.raises(UserError, match="is the server up"):
        load(served.url)
