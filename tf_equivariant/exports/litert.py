"""Converts an export to LiteRT (formerly TensorFlow Lite), for phones and embedded devices.

The SavedModel's own signatures are called on one image of the model's size. The converter can then
fold away the resizing and the loops, which have no built-in ops.
"""

import contextlib
import io
import re
from pathlib import Path
from typing import Any

from tf_equivariant.core.description import PREDICT, PREPARED
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import Guard, PathLike, as_path
from tf_equivariant.core.progress import doing
from tf_equivariant.core.storage import staged
from tf_equivariant.exports.manifest import USER_MODEL
from tf_equivariant.exports.model import Model, loaded


def export_litert(model: Model | PathLike, out: PathLike, int8: bool = False) -> dict[str, Any]:
    """Writes an export as a LiteRT model, which has built-in ops only.

    Its input is `images` [1, H, W, C], as `Model.prepare` gives them. Its outputs are `features`
    and, for a classifier or clusters, the outputs of `predict` or `class_probabilities`.

    Args:
        model: An export, or its folder.
        out: The `.tflite` file to write.
        int8: Whether to store the weights as 8-bit integers, by dynamic-range quantisation. That
            needs no calibration images, and leaves the inputs and outputs as they are.

    Returns:
        "litert", the file; its "bytes"; the input's "shape" and "dtype"; and the "outputs".

    Example:
        >>> export_litert("exported_models/aetv2", "encoder.tflite")["outputs"]
        ['features']
    """
    path, model = check_litert_name(out), loaded(model)
    if model.location is None:
        raise UserError("a served model cannot be converted; give its export folder")
    content, outputs = _convert(model, int8)
    with staged(path) as partial:
        partial.write_bytes(content)
    image = model.manifest.image
    return {
        "litert": str(path),
        "bytes": len(content),
        "shape": [1, *image.shape],
        "dtype": image.dtype.name,
        "outputs": outputs,
    }


def check_litert_name(out: PathLike) -> Path:
    if (path := as_path(out, "out")).suffix != ".tflite":
        raise UserError(f"a LiteRT model's name must end in .tflite, and {path} does not")
    return Guard().merged(path)


@doing("converting to LiteRT")
def _convert(model: Model, int8: bool) -> tuple[bytes, list[str]]:
    import tensorflow as tf
    from tensorflow.lite.python.convert import ConverterError

    saved, image = tf.saved_model.load(str(model.location)), model.manifest.image
    known = model.manifest.signatures
    # A head replaces a supervised model's own classifier, as it does in `predict`.
    head = next(([name] for name in (PREDICT, "class_probabilities") if name in known), [])

    @tf.function(input_signature=[tf.TensorSpec([1, *image.shape], image.dtype, "images")])
    def serving_default(images: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs: dict[str, tf.Tensor] = {}
        for name in "serving_default", *head:
            if PREPARED + name in known:
                outputs |= saved.signatures[PREPARED + name](images=tf.cast(images, tf.float32))
            else:
                outputs |= saved.signatures[name](images=images)
        return outputs

    traced = serving_default.get_concrete_function()
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], saved)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if int8 else []
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return converter.convert(), sorted(traced.structured_outputs)
    except ConverterError as error:
        ops = sorted(set(re.findall(r"'tf\.(\w+)' op", str(error)))) or ["some of its layers"]
        raise UserError(
            f"LiteRT has no built-in op for {', '.join(ops)}; {_advice(model)}"
        ) from error


def _advice(model: Model) -> str:
    if model.manifest.method == USER_MODEL:
        return (
            "leave such layers out of your model, and if one precedes the encoder, give the model "
            "an input of the encoder's own size"
        )
    advice = "if an earlier release made this export, run `tf-equivariant export RUN_DIR`"
    if head := model.manifest.description.head:
        verb = "classify" if head.kind == "classifier" else "cluster"
        advice += f", and give the new version to `{verb}` as --model, with --export-dir"
    return f"{advice}, and convert the result"
