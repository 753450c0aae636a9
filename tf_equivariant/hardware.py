"""What the machine has: its precisions, and its memory."""

import os
from pathlib import Path

import psutil
import tensorflow as tf


def dtype_policy(precision: str) -> str:
    """Returns the Keras policy for `--precision`."""
    wanted = precision == "bfloat16" or (precision == "auto" and has_bfloat16())
    return "mixed_bfloat16" if wanted else "float32"


def has_bfloat16() -> bool:
    """Whether bfloat16 is faster than float32 here. Where it is emulated, it is far slower."""
    if gpus := tf.config.get_visible_devices("GPU"):
        details = map(tf.config.experimental.get_device_details, gpus)
        return all(each.get("compute_capability", (0, 0)) >= (8, 0) for each in details)
    turned_off = os.environ.get("TF_ENABLE_ONEDNN_OPTS") in ("0", "false")
    return not turned_off and bool(_processor() & {"avx512_bf16", "amx_bf16"})


def slow_on_one_image() -> bool:
    """Whether a convolution takes hundreds of times longer on one image than on two.

    For a batch of one, TensorFlow hands oneDNN the kernel in a layout that only its AVX-512 code
    and its reference loop can read.
    """
    turned_on = os.environ.get("TF_ENABLE_ONEDNN_OPTS") in ("1", "true")
    return turned_on and "avx512f" not in _processor() and not tf.config.get_visible_devices("GPU")


def _processor() -> set[str]:
    """Returns the words of Linux's description of it, its instruction sets among them."""
    description = Path("/proc/cpuinfo")
    return set(description.read_text().split()) if description.exists() else set()


def free_memory() -> int:
    """Returns the bytes that this process can still take, also inside a container."""
    free = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdecimal():
        free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free
