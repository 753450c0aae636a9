"""The baseline of `defects`: each DINOv2 patch's distance to the nearest patch of another image.

Whole images are encoded at their own size, in PyTorch, as AnomalyDINO does. It writes each image's
highest distance and that patch's centre, for the last layer and for the ninth.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModel

from benchmarks.peer import normalised

LAYERS, PATCH = (12, 9), 14
# The reference patches, which are a random sample of all.
REFERENCES = 30_000


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.regions.patches", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    files = sorted(arguments.folder.rglob("*.*"))
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    tokens, centres = [], []
    for file in files:
        image = Image.open(file).convert("RGB")
        columns, rows = (round(side / PATCH) for side in image.size)
        pixels = torch.from_numpy(normalised(image.resize((columns * PATCH, rows * PATCH))))
        with torch.inference_mode():
            found = model(pixels.permute(2, 0, 1)[None], output_hidden_states=True)
        layers = torch.stack([found.last_hidden_state, found.hidden_states[LAYERS[1]]])[:, 0, 1:]
        tokens.append(torch.nn.functional.normalize(layers, dim=2).numpy())
        grid = np.indices((rows, columns))[::-1].reshape(2, -1).T
        centres.append((grid + 0.5) / (columns, rows) * image.size)
    owners = np.repeat(np.arange(len(files)), [*map(len, centres)])
    chosen = np.random.default_rng(0).permutation(len(owners))[:REFERENCES]
    references = np.concatenate(tokens, 1)[:, chosen].transpose(0, 2, 1)
    scores, places = [], []
    for number, own in enumerate(tokens):
        distances = 1 - np.where(owners[chosen] == number, -1, own @ references).max(2)
        scores.append(distances.max(1))
        places.append(centres[number][distances.argmax(1)])
    names = [file.relative_to(arguments.folder).as_posix() for file in files]
    np.savez(arguments.out, files=names, layers=LAYERS, scores=scores, centres=places)


if __name__ == "__main__":
    main()
