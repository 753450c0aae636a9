"""Encodes a folder as most people would: with frozen DINOv2-small in PyTorch, by `transformers`.

Each image is stretched to 224 px, and its features are the class token. The result is an `.npz`
file of "features" [N, 384] in the order of the files' names, and the "seconds" that reading and
encoding took, without the loading of the model.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModel

_SIDE = 224  # pixels
# This was the quickest of 1, 4, 8 and 32 on two cores.
_BATCH_SIZE = 8
# ImageNet's channel statistics, which the model was trained with.
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def read(file: Path) -> np.ndarray:
    return normalised(
        Image.open(file).convert("RGB").resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    )


def normalised(image: Image.Image) -> np.ndarray:
    return (np.asarray(image, np.float32) / 255 - _MEAN) / _DEVIATION


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.peer", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--first", type=int, help="encode only this many files")
    arguments = parser.parse_args()
    files = sorted(arguments.folder.iterdir())[: arguments.first]
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    began, features = time.perf_counter(), []
    with torch.inference_mode():
        for start in range(0, len(files), _BATCH_SIZE):
            images = np.stack([read(file) for file in files[start : start + _BATCH_SIZE]])
            pixels = torch.from_numpy(images).permute(0, 3, 1, 2)
            # The class token is a view of all the tokens, which would otherwise stay in memory.
            features.append(model(pixels).pooler_output.numpy().copy())
    np.savez(arguments.out, features=np.concatenate(features), seconds=time.perf_counter() - began)


if __name__ == "__main__":
    main()
