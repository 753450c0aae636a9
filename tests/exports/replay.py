"""Runs every signature of some exports, with TensorFlow alone. See `.ci/serving-floor`.

The first argument is "record", which saves the answers beside each export, or "compare".
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

action, *versions = sys.argv[1:]
for version in versions:
    answers, saved = {}, tf.saved_model.load(version)
    for name, function in saved.signatures.items():
        inputs = {}
        for key, spec in function.structured_input_signature[1].items():
            shape = [2, *(side or 32 for side in spec.shape[1:])]
            levels = np.random.default_rng(0).integers(0, 256, shape)
            if spec.dtype == tf.string:
                inputs[key] = tf.io.encode_png(np.arange(128, dtype=np.uint8).reshape(2, 8, 8, 1))
            else:
                inputs[key] = tf.cast(levels / 255 if key == "parameters" else levels, spec.dtype)
        outputs = function(**inputs).items()
        answers |= {f"{name} {key}": x.numpy() for key, x in outputs if x.dtype != tf.string}
    path = Path(version).with_name("answers.npz")
    if action == "record":
        np.savez(path, **answers)
        continue
    for name, wanted in np.load(path).items():
        rounding = 1 if wanted.dtype == np.uint8 else 1e-4
        np.testing.assert_allclose(answers[name], 1.0 * wanted, 1e-3, rounding, err_msg=name)
    print(f"{version}: {len(answers)} outputs agree under TensorFlow {tf.__version__}")
