"""Times the bare networks in PyTorch: channels-last, with fused Adam, on tensors in memory."""

import itertools
from collections.abc import Sequence

import torch
from torch import nn

from benchmarks.speed.timing import (
    AEAE_SIZES,
    ALEXNET_LAYERS,
    DEFAULT_LAYERS,
    NETWORKS,
    NIN_BLOCKS,
    measure,
    seconds_a_call,
)


def run(name: str, seconds: float, bfloat16: bool) -> dict[str, float]:
    network = NETWORKS[name]
    make = {"NIN": _nin, "AlexNet": _alexnet, "AEAE": _aeae, "Default": _default}.get(name, _dino)
    model = make().to(memory_format=torch.channels_last)
    early, late, decoder = model
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    views = torch.rand(int(network.views * network.batch_size), *network.seen).permute(0, 3, 1, 2)
    shape = network.stored if name == "Default" else network.seen
    images = torch.rand(network.batch_size, *shape).permute(0, 3, 1, 2)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=bfloat16):
            codes = late(early(views))
            first, second = codes.chunk(2)
            if name == "AEAE":
                clean, moved = views.flatten(1).chunk(2)
                drawn = decoder(torch.cat([first, second, first + 0.1]))
                loss = nn.functional.mse_loss(drawn, torch.cat([clean, moved, moved]))
            else:
                given = codes if name == "Default" else torch.cat([first, second], 1)
                loss = decoder(given).float().square().mean()
        loss.backward()
        optimizer.step()

    def encode(count: int) -> None:
        if model.training:
            model.eval()
        with torch.no_grad(), torch.autocast("cpu", enabled=bfloat16):
            some = images[:count]
            # The default's features are of the mirror image too.
            early(torch.cat([some, some.flip(3)]) if name == "Default" else some)

    return measure(network, step, encode, seconds)


def one_image(seconds: float) -> dict[str, float]:
    """Returns the milliseconds that the default backbone takes for an image and its mirror image.

    "frozen" has its batch normalisation folded, and its layers fused by TorchScript.
    """
    network = _default()[0].to(memory_format=torch.channels_last).eval()
    image = torch.rand(1, *NETWORKS["Default"].stored).permute(0, 3, 1, 2)
    frozen = torch.jit.optimize_for_inference(torch.jit.script(network))

    def milliseconds(encode: nn.Module) -> float:
        return 1_000 * seconds_a_call(lambda: encode(torch.cat([image, image.flip(3)])), seconds)

    with torch.inference_mode():
        return {"eager": milliseconds(network), "frozen": milliseconds(frozen)}


def _unit(inputs: int, width: int, kernel: int, stride: int, padding: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, width, kernel, stride, padding, bias=False)
    return [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


def _parts(*parts: Sequence[nn.Module]) -> nn.ModuleList:
    """Holds the layers up to the features, the rest of the encoder, and the decoder."""
    return nn.ModuleList(nn.Sequential(*part) for part in parts)


def _default() -> nn.ModuleList:
    blocks, inputs = [], 3
    for width, kernel, stride, pooled in DEFAULT_LAYERS:
        blocks.append([nn.MaxPool2d(2)] * pooled + _unit(inputs, width, kernel, stride, 1))
        inputs = width
    late = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    projector = [nn.Linear(inputs, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 128)]
    return _parts(list(itertools.chain(*blocks)), late, projector)


class _Tokens(nn.Module):
    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        tokens = patches.flatten(2).transpose(1, 2)
        return torch.cat([tokens[:, :1], tokens], 1)


def _dino() -> nn.ModuleList:
    """Builds DINOv2 from PyTorch's fused layers, with no layer scale, which could be folded in."""
    layers = [
        nn.TransformerEncoderLayer(384, 6, 1_536, 0, "gelu", batch_first=True, norm_first=True)
        for _ in range(12)
    ]
    return _parts([nn.Conv2d(3, 384, 14, 14), _Tokens(), *layers, nn.LayerNorm(384)], [], [])


def _nin() -> nn.ModuleList:
    blocks: list[list[nn.Module]] = []
    inputs = 3
    for kernel, widths in NIN_BLOCKS:
        blocks.append([])
        for side, width in zip((kernel, 1, 1), widths, strict=True):
            blocks[-1] += _unit(inputs, width, side, 1, side // 2)
            inputs = width
    early = [*blocks[0], nn.MaxPool2d(3, 2, 1), *blocks[1], nn.AvgPool2d(3, 2, 1)]
    late = [*blocks[2], *blocks[3], nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return _parts(early, late, [nn.Linear(2 * inputs, 8)])


def _alexnet() -> nn.ModuleList:
    blocks, inputs = [], 3
    for width, kernel, stride, padding, pooled in ALEXNET_LAYERS:
        blocks.append(_unit(inputs, width, kernel, stride, padding) + [nn.MaxPool2d(3, 2)] * pooled)
        inputs = width
    late = [*blocks.pop(), nn.Flatten()]
    for inputs in (9_216, 4_096):
        late += [nn.Linear(inputs, 4_096, bias=False), nn.BatchNorm1d(4_096), nn.ReLU(inplace=True)]
    return _parts(list(itertools.chain(*blocks)), late, [nn.Linear(2 * 4_096, 8)])


def _aeae() -> nn.ModuleList:
    def perceptron(sizes: Sequence[int]) -> list[nn.Module]:
        pairs = [(nn.Linear(*pair), nn.ReLU(inplace=True)) for pair in itertools.pairwise(sizes)]
        return list(itertools.chain(*pairs))[:-1]

    decoder = [*perceptron(AEAE_SIZES[::-1]), nn.Sigmoid()]
    return _parts([nn.Flatten(), *perceptron(AEAE_SIZES)], [], decoder)
