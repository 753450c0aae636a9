"""Runs a SavedModel through the C++ loader that TF Serving uses, with no TensorFlow in Python.

The arguments are TensorFlow's folder and the model's. It reads a pickled list of
({tensor: array}, {output: tensor}) on stdin, and writes a list of {output: array}.
"""

import ctypes
import pickle
import sys
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np

FLOAT, UINT8, STRING, BOOL = 1, 4, 7, 10
STRING_BYTES = 24  # sizeof(TF_TString)

library = ctypes.CDLL(f"{sys.argv[1]}/libtensorflow_cc.so.2")


class Pointer(c_void_p):
    """A subclass, so that ctypes does not turn it into a 32-bit integer."""


class Port(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


def call(name, *arguments, returns=Pointer):
    function = getattr(library, f"TF_{name}")
    function.restype = returns
    return function(*arguments)


def checked(name, *arguments):
    status = call("NewStatus")
    answer = call(name, *arguments, status)
    if call("GetCode", status, returns=c_int):
        sys.exit(call("Message", status, returns=c_char_p).decode())
    return answer


def ports(graph, names):
    pairs = [name.split(":") for name in names]
    found = [Port(call("GraphOperationByName", graph, op.encode()), int(i)) for op, i in pairs]
    return (Port * len(found))(*found)


def to_tensor(array):
    kind = {"f": FLOAT, "u": UINT8, "O": STRING}[array.dtype.kind]
    size = array.size * (STRING_BYTES if kind == STRING else array.itemsize)
    shape = (c_int64 * array.ndim)(*array.shape)
    tensor = call("AllocateTensor", kind, shape, array.ndim, c_size_t(size))
    data = call("TensorData", tensor)
    if kind != STRING:
        ctypes.memmove(data, array.tobytes(), size)
        return tensor
    for index, text in enumerate(array):
        place = Pointer(data.value + index * STRING_BYTES)
        call("StringInit", place)
        call("StringCopy", place, text, c_size_t(len(text)))
    return tensor


def to_bytes(place):
    size = call("StringGetSize", place, returns=c_size_t)
    return ctypes.string_at(call("StringGetDataPointer", place), size)


def to_array(tensor):
    kind, data = call("TensorType", tensor, returns=c_int), call("TensorData", tensor)
    rank = call("NumDims", tensor, returns=c_int)
    shape = [call("Dim", tensor, axis, returns=c_int64) for axis in range(rank)]
    if kind == STRING:
        places = (Pointer(data.value + index * STRING_BYTES) for index in range(shape[0]))
        return np.array(list(map(to_bytes, places)), object)
    raw = ctypes.string_at(data, call("TensorByteSize", tensor, returns=c_size_t))
    return np.frombuffer(raw, {FLOAT: np.float32, UINT8: np.uint8, BOOL: bool}[kind]).reshape(shape)


def main():
    graph, options, tags = call("NewGraph"), call("NewSessionOptions"), (c_char_p * 1)(b"serve")
    folder = sys.argv[2].encode()
    session = checked("LoadSessionFromSavedModel", options, None, folder, tags, 1, graph, None)
    answers = []
    for feeds, fetches in pickle.load(sys.stdin.buffer):
        inputs = (Pointer * len(feeds))(*map(to_tensor, feeds.values()))
        outputs = (Pointer * len(fetches))()
        given = ports(graph, feeds), inputs, len(feeds)
        wanted = ports(graph, fetches.values()), outputs, len(fetches)
        checked("SessionRun", session, None, *given, *wanted, None, 0, None)
        answers.append(dict(zip(fetches, map(to_array, outputs), strict=True)))
    assert not {"tensorflow", "keras", "tf_equivariant"} & sys.modules.keys()
    pickle.dump(answers, sys.stdout.buffer)


if __name__ == "__main__":
    main()
