"""SimCLR from lightly's own parts: its ResNet-18 for small images, views, head and loss."""

import math
import time

import numpy as np
import torch
from lightly.loss import NTXentLoss
from lightly.models import ResNetGenerator
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from lightly.transforms.utils import IMAGENET_NORMALIZE
from PIL import Image
from torch import nn

from tf_equivariant.core.hardware import has_bfloat16

# The optimiser of lightly's CIFAR-10 benchmark, at the smallest batch that it reports.
_BATCH, _RATE, _DECAY = 128, 6e-2, 5e-4


def learn_features(
    images: np.ndarray, training: np.ndarray, minutes: float, seed: int
) -> np.ndarray:
    """Trains on the rows `training` [N] of uint8 RGB [N, S, S, 3]; returns features [N, 512]."""
    torch.manual_seed(seed)
    random, rows = np.random.default_rng(seed), np.flatnonzero(training)
    *layers, _ = ResNetGenerator("resnet-18").children()
    encoder = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = nn.Sequential(encoder, SimCLRProjectionHead(512, 512, 128))
    model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), _RATE, momentum=0.9, weight_decay=_DECAY)
    make_views = SimCLRTransform(input_size=images.shape[1], cj_strength=0.5, gaussian_blur=0.0)
    criterion, bfloat16, began = NTXentLoss(), has_bfloat16(), time.monotonic()

    while (progress := (time.monotonic() - began) / (60 * minutes)) < 1:
        optimizer.param_groups[0]["lr"] = _RATE * (1 + math.cos(math.pi * progress)) / 2
        chosen = images[random.choice(rows, _BATCH, replace=False)]
        pairs = [make_views(Image.fromarray(image)) for image in chosen]
        with torch.autocast("cpu", enabled=bfloat16):
            first, second = (model(torch.stack(views)) for views in zip(*pairs, strict=True))
        optimizer.zero_grad()
        criterion(first.float(), second.float()).backward()
        optimizer.step()

    encoder.eval()
    mean, deviation = (torch.tensor(IMAGENET_NORMALIZE[key]) for key in ("mean", "std"))
    with torch.no_grad(), torch.autocast("cpu", enabled=bfloat16):
        batches = ((part / 255 - mean) / deviation for part in torch.tensor(images).split(_BATCH))
        return torch.cat([encoder(part.permute(0, 3, 1, 2)) for part in batches]).float().numpy()
