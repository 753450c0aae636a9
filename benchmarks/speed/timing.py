"""The networks that are timed, and the timing loop that both frameworks share."""

import dataclasses
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Network:
    method: str
    preset: str
    batch_size: int
    stored: tuple[int, int, int]  # an image in the data
    seen: tuple[int, int, int]  # and as the network gets it
    views: float = 2  # of each image in a step; 0 if it is not trained


NETWORKS = {
    "Default": Network("aetv2", "fast", 128, (32, 32, 3), (16, 16, 3), views=3.5),
    "NIN": Network("aetv2", "paper-literal", 64, (32, 32, 3), (32, 32, 3)),
    "AlexNet": Network("aetv2", "imagenet-literal", 64, (256, 256, 3), (224, 224, 3)),
    "AEAE": Network("aeae", "paper", 256, (28, 28, 1), (32, 32, 1)),
    "DINOv2-small": Network("aetv2", "fast", 8, (224, 224, 3), (224, 224, 3), views=0),
}
# Width, kernel, stride, and whether a pooling comes first.
DEFAULT_LAYERS = (
    (64, 4, 2, False),
    (64, 3, 1, False),
    (128, 3, 1, True),
    (128, 3, 1, False),
    (256, 3, 1, True),
    (256, 3, 1, False),
)
# The kernel's side and the widths of each block.
NIN_BLOCKS = (5, (192, 160, 96)), (5, (192,) * 3), (3, (192,) * 3), (3, (192,) * 3)
# Width, kernel, stride, padding, and whether a pooling follows.
ALEXNET_LAYERS = (
    (64, 11, 4, 2, True),
    (192, 5, 1, 2, True),
    (384, 3, 1, 1, False),
    (256, 3, 1, 1, False),
    (256, 3, 1, 1, True),
)
AEAE_SIZES = 32 * 32, 500, 500, 2_000, 15


def seconds_a_call(call: Callable[[], Any], seconds: float) -> float:
    """Returns the mean over at least three calls and `seconds`, after two to warm up."""
    call(), call()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.mean(times)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1_024


def measure(
    network: Network, step: Callable[[], Any], encode: Callable[[int], Any], seconds: float
) -> dict[str, float]:
    """Times a training step, and `encode(count)` for a batch and for one image."""
    found = {}
    if network.views:
        found["training"] = network.batch_size / seconds_a_call(step, seconds)
        found["memory"] = peak_megabytes()
    return found | encoding(network, encode, seconds)


def encoding(network: Network, encode: Callable[[int], Any], seconds: float) -> dict[str, float]:
    count = network.batch_size
    return {
        "encoding": count / seconds_a_call(lambda: encode(count), seconds / 4),
        "latency": 1_000 * seconds_a_call(lambda: encode(1), seconds / 8),
    }
