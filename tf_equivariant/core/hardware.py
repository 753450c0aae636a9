"""What the machine has: its devices, their precisions, and its memory."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

# The threads that decode or compare images. Each may hold one at full size, so they are capped.
THREADS = min(os.cpu_count() or 1, 8)


def gpus() -> list[Any]:
    """Returns the GPUs that TensorFlow will use."""
    import tensorflow as tf

    return tf.config.get_visible_devices("GPU")


def describe_devices() -> str:
    """Returns words such as "the CPU (8 cores)" or "2 × NVIDIA L4"."""
    if names := [each.get("device_name", "GPU") for each in _gpu_details()]:
        return ", ".join(f"{names.count(name)} × {name}" for name in dict.fromkeys(names))
    return f"the CPU ({os.cpu_count()} cores)"


def unused_card() -> str | None:
    """Returns the name of an NVIDIA card that the driver lists, unless the user hid them all."""
    program = shutil.which("nvidia-smi")
    if program and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        with suppress(OSError, subprocess.TimeoutExpired):
            listing = subprocess.run([program, "-L"], capture_output=True, text=True, timeout=5)
            if found := re.search(r"^GPU \d+: (.+?)( \(UUID.*)?$", listing.stdout, re.MULTILINE):
                return found[1]
    return None


def dtype_policy(precision: str) -> str:
    """Returns the Keras policy for `--precision`."""
    wanted = precision == "bfloat16" or (precision == "auto" and has_bfloat16())
    return "mixed_bfloat16" if wanted else "float32"


def has_bfloat16() -> bool:
    """Returns whether bfloat16 is faster than float32 here. Emulated, it is far slower."""
    if details := _gpu_details():
        return all(each.get("compute_capability", (0, 0)) >= (8, 0) for each in details)
    return processor_has_bfloat16()


def processor_has_bfloat16() -> bool:
    turned_off = os.environ.get("TF_ENABLE_ONEDNN_OPTS") in ("0", "false")
    return not turned_off and bool(_processor() & {"avx512_bf16", "amx_bf16"})


def slow_on_one_image() -> bool:
    """Returns whether a convolution takes hundreds of times longer on one image than on two.

    For a batch of one, TensorFlow hands oneDNN the kernel in a layout that only its AVX-512 code
    and its reference loop can read. A constant kernel with a bias is not affected.
    """
    turned_on = os.environ.get("TF_ENABLE_ONEDNN_OPTS") in ("1", "true")
    return turned_on and "avx512f" not in _processor() and not gpus()


def free_memory() -> int:
    """Returns the bytes that this process can still take, also inside a container."""
    free = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdecimal():
        free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free


def _gpu_details() -> list[dict[str, Any]]:
    import tensorflow as tf

    return [tf.config.experimental.get_device_details(each) for each in gpus()]


def _processor() -> set[str]:
    """Returns the words of /proc/cpuinfo, which include the processor's instruction sets."""
    description = Path("/proc/cpuinfo")
    return set(description.read_text().split()) if description.exists() else set()
