"""A method and a backbone from outside the package, written against its public names alone."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_equivariant import UserError, backbones, embed, recipes, train, trainer_main
from tf_equivariant.methods import Method, Traits
from tf_equivariant.recipes import ModelSettings, Preset, Recipe, option, setting_group


class OneLayer(backbones.ConvolutionalBackbone):
    def define_blocks(self):
        return {"only": self.unit("only", 4, 3, stride=2)}


@setting_group
class TurnSettings(ModelSettings):
    backbone: str = option("one_layer", "the convolutions")
    heads: tuple[int, ...] = option((1, 1, 1), "of each attention layer")


class Turns(Method):
    """Tells whether an image is upside down. None of its layers has a name."""

    settings_class = TurnSettings

    def create_layers(self):
        self.backbone = backbones.make_backbone(self.settings.backbone, dtype=self.dtype_policy)
        self.attention = [keras.layers.MultiHeadAttention(n, 4) for n in self.settings.heads]
        self.head = keras.layers.Dense(1, dtype="float32")
        self.head(self.call(tf.zeros((1, *self.image_size, self.channels))))

    def call(self, images, training=False):
        x = self.backbone(images, training=training)["only"]
        for layer in self.attention:
            x += layer(x, x)
        return tf.cast(keras.ops.reshape(x, (-1, np.prod(x.shape[1:]))), tf.float32)

    def term_weights(self):
        return {"turn": 1.0}

    def terms(self, images, draws, training):
        turned = draws.chance(0.5)
        shown = tf.where(turned[:, None, None, None], tf.reverse(images, [1, 2]), images)
        logits = self.head(self.call(shown, training))[:, 0]
        return {"turn": tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(turned, "float32"), logits)}

    def traits(self):
        return Traits(backbone=self.settings.backbone)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setattr(recipes, "RECIPES", dict(recipes.RECIPES))
    monkeypatch.setattr(backbones, "BACKBONES", dict(backbones.BACKBONES))
    backbones.register_backbone("one_layer", OneLayer)
    recipes.register_method(Recipe("turns", Turns, {"fast": Preset(TurnSettings())}))


@pytest.mark.slow
def test_it_trains_resumes_exports_and_embeds(capsys):
    settings = {"steps": 4, "batch_size": 8, "precision": "float32", "checkpoint_seconds": 0}
    whole = train("digits", "turns", run_dir=Path("run"), **settings)
    assert whole.manifest.description.backbone == "one_layer"

    shutil.rmtree("exported_models")
    for step in 3, 4:
        Path(f"run/checkpoints/step-{step:09d}.npz").unlink()
    trainer_main("turns", argv=["--config", "run/config.json", "--heads", "1", "1", "1", "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["resumed_from_step"], summary["steps"]) == (2, 4)
    done = embed(summary["export"], "digits", "features.npz")
    assert (done["images"], done["dimensions"]) == (1_797, 64)
    assert done["fingerprint"] == whole.manifest.fingerprint


def test_unnamed_layers_get_names_that_differ_and_last():
    first, second = Turns((8, 8, 1)), Turns((8, 8, 1))
    assert len(first.named_weights()) == len(first.weights) == 5 + 24 + 2
    assert list(first.named_weights()) == list(second.named_weights())


def test_a_layer_that_was_not_built_is_refused(monkeypatch):
    def create_layers(self):
        self.head = keras.layers.Dense(1)
        self.stem = self.add_weight(())

    monkeypatch.setattr(Turns, "create_layers", create_layers)
    monkeypatch.setattr(
        Turns, "call", lambda self, x, _=0: self.stem * tf.cast(x[:, 0, :, 0], "float32")
    )
    with pytest.raises(UserError, match="neither trained nor saved"):
        train("digits", "turns", steps=1, precision="float32")


def test_names_that_are_taken_are_refused():
    @setting_group
    class Clashing(ModelSettings):
        seed: int = option(0, "another")

    with pytest.raises(ValueError, match="seed"):
        Recipe("other", Turns, {"fast": Preset(Clashing())})
    with pytest.raises(ValueError, match="already"):
        recipes.register_method(Recipe("aetv2", Turns, {"fast": Preset(TurnSettings())}))
    with pytest.raises(ValueError, match="already"):
        backbones.register_backbone("nin", OneLayer)
