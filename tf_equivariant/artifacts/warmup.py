"""The requests that TF Serving replays before it offers a version."""

from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

WARMUP = Path("assets.extra", "tf_serving_warmup_requests")


def write_warmup(version: Path, requests: Mapping[str, Mapping[str, tf.Tensor]]) -> None:
    """Writes one `PredictionLog` for each signature's inputs.

    The four enclosing messages are written by field number, so that exporting does not need
    `tensorflow-serving-api`. The tests read them back with that package.
    """
    with tf.io.TFRecordWriter(str(version / WARMUP)) as writer:
        for signature, inputs in requests.items():
            request = _field(1, _field(3, signature.encode()))  # model_spec.signature_name
            for name, tensor in inputs.items():
                value = tf.make_tensor_proto(tensor.numpy(), tensor.dtype).SerializeToString()
                request += _field(2, _field(1, name.encode()) + _field(2, value))  # inputs[name]
            writer.write(_field(6, _field(1, request)))  # predict_log.request


def _field(number: int, payload: bytes) -> bytes:
    """Encodes a length-delimited protocol buffer field."""
    head, length = bytearray([number << 3 | 2]), len(payload)
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length]) + payload
