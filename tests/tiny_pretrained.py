"""Writes tiny models with random weights, as `transformers` saves real ones."""

import json

import numpy as np
from safetensors.numpy import save_file


def write_dinov2(folder, gated=False):
    width, hidden = 12, 32 if gated else 48
    config = {"model_type": "dinov2", "hidden_size": width, "num_hidden_layers": 4}
    config |= {"num_attention_heads": 2, "patch_size": 4, "image_size": 20}
    config |= {"layer_norm_eps": 1e-6, "use_swiglu_ffn": gated}
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.position_embeddings": (1, 26, width),
        **_layer("embeddings.patch_embeddings.projection", width, 3, 4, 4),
        **_layer("layernorm", width),
    }
    inner, outer = ("weights_in", "weights_out") if gated else ("fc1", "fc2")
    for layer in (f"encoder.layer.{number}" for number in range(4)):
        for name in "attention.query", "attention.key", "attention.value", "output.dense":
            shapes |= _layer(f"{layer}.attention.{name}", width, width)
        shapes |= _layer(f"{layer}.mlp.{inner}", hidden * (1 + gated), width)
        shapes |= _layer(f"{layer}.mlp.{outer}", width, hidden)
        for number in 1, 2:
            shapes |= _layer(f"{layer}.norm{number}", width)
            shapes[f"{layer}.layer_scale{number}.lambda1"] = (width,)
    return _write(folder, config, shapes)


def write_resnet(folder, layer_type="bottleneck"):
    config = {"model_type": "resnet", "layer_type": layer_type, "embedding_size": 4}
    config |= {"depths": [1, 2, 1, 1], "hidden_sizes": [8, 12, 16, 20]}
    convolutions, given = {"embedder.embedder": (4, 3, 7, 7)}, 4
    for stage, (depth, width) in enumerate(zip(*[*config.values()][-2:], strict=True)):
        convolutions[f"encoder.stages.{stage}.layers.0.shortcut"] = width, given, 1, 1
        for unit in range(depth):
            thin = width // 4
            kernels = [(thin, given, 1, 1), (thin, thin, 3, 3), (width, thin, 1, 1)]
            if layer_type == "basic":
                kernels = [(width, given, 3, 3), (width, width, 3, 3)]
            for number, kernel in enumerate(kernels):
                convolutions[f"encoder.stages.{stage}.layers.{unit}.layer.{number}"] = kernel
            given = width
    shapes = {}
    for name, kernel in convolutions.items():
        shapes[f"resnet.{name}.convolution.weight"] = kernel
        for each in "weight", "bias", "running_mean", "running_var":
            shapes[f"resnet.{name}.normalization.{each}"] = kernel[:1]
    return _write(folder, config, shapes)


def _layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _write(folder, config, shapes):
    random, weights = np.random.RandomState(0), {}
    for name, shape in shapes.items():
        noise = random.uniform(-1, 1, shape)
        is_gain = len(shape) == 1 and not name.endswith(("bias", "mean"))
        scale = 2 / np.prod(shape[1:]) ** 0.5 if len(shape) > 1 else 0.3
        weights[name] = np.float32(is_gain + scale * noise)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    levels = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.25, 0.3]}
    crop = {"crop_size": {"height": 16, "width": 16}, "size": {"shortest_edge": 18}}
    (folder / "preprocessor_config.json").write_text(json.dumps(levels | crop))
    return folder
