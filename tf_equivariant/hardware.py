"""What the machine has: its precisions, and its memory."""

import os
import re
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
    cpu = Path("/proc/cpuinfo")
    if os.environ.get("TF_ENABLE_ONEDNN_OPTS") in ("0", "false") or not cpu.exists():
        return False
    return bool(re.search(r"\b(avx512_bf16|amx_bf16)\b", cpu.read_text()))


def free_memory() -> int:
    """Returns the bytes that this process can still take, also inside a container."""
    free = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdecimal():
        free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free
