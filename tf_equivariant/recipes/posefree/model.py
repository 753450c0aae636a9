"""The pose-free model: a content that no turn, mirror or shift changes, and a pose that follows."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.core.description import Traits, Transformations
from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import Isometry
from tf_equivariant.losses import contrastive_loss
from tf_equivariant.recipes.memory_bank import NeighbourMemory
from tf_equivariant.recipes.method import Method, Tensors
from tf_equivariant.recipes.posefree import polar
from tf_equivariant.recipes.posefree.localisation import Finder, cut_out
from tf_equivariant.recipes.posefree.polar import SECTORS, PolarNetwork, distorted, shaded
from tf_equivariant.recipes.posefree.pose import Templates, pose_loss, pose_signatures, read_pose
from tf_equivariant.recipes.posefree.recipe import PoseFreeSettings

# The content groups best, the blocks keep more detail, and the harmonics tell like things apart.
_FEATURES = ("content", "block3", "block4", "harmonics")
# Of the distortions, in the two views. The mild one is matched to templates and neighbours.
_STRENGTHS = (0.3, 1.0)
# The brightness of a stain or a band is a measurement, so it gets only this share of the shading.
_MEASURED = 1 / 3


@keras.saving.register_keras_serializable("tf_equivariant")
class PoseFree(Method):
    """Finds the thing in each image, and reads it in polar form, where a turn is only a roll."""

    settings_class = PoseFreeSettings
    settings: PoseFreeSettings

    def create_layers(self) -> None:
        settings, self.mirrors = self.settings, 1 + self.settings.flip
        widths = tuple(settings.network_width * 2**block for block in range(4))
        self.finder = Finder(self.image_size, settings.find_centre, name="finder")
        self.network = PolarNetwork(
            self.channels, widths, settings.sync_batch_norm, dtype=self.dtype_policy, name="network"
        )
        self.content_head = keras.Sequential(
            [
                keras.Input([widths[-1]]),
                keras.layers.Dense(widths[-1], use_bias=False, dtype="float32", name="hidden"),
                keras.layers.BatchNormalization(
                    momentum=0.9, synchronized=settings.sync_batch_norm, dtype="float32"
                ),
                keras.layers.ReLU(dtype="float32"),
                keras.layers.Dense(settings.content_size, dtype="float32", name="content"),
            ],
            name="content_head",
        )
        self.pose_head: Any = None
        self.templates = self.memory = None
        if settings.pose_weight:
            poses = polar.SPOKES // SECTORS * self.mirrors
            self.pose_head = keras.layers.Dense(poses, dtype="float32", name="pose_head")
            self.pose_head.build((None, widths[-1]))
            self.templates = Templates(settings.content_size, settings.flip, name="templates")
        if settings.neighbours:
            self.memory = NeighbourMemory(settings.content_size, settings.neighbours, name="memory")

    @property
    def compares_examples(self) -> bool:
        return True

    def adapt(self, images: Any) -> None:
        self.finder.adapt(self._contrast(images))

    def call(self, images: tf.Tensor) -> tf.Tensor:
        found = self.feature_maps(images)
        # Features are standardised one by one before use, so only repeats can give a unit vector
        # about the weight of a block.
        for name in "content", "harmonics":
            size = found[name].shape[1]
            repeats = max(found["block4"].shape[1] // size, 1)
            found[name] = tf.tile(found[name] * size**0.5, [1, repeats])
        return tf.concat([found[name] for name in _FEATURES], 1)

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        """Returns the content, the blocks' peaks and the harmonics. None depends on the pose."""
        views = polar.along_axis(self._cutouts(images))[0]
        maps, looks = self._look(views), self.mirrors * len(polar.LOOKS)
        found = {"content": self._content(maps), **{k: _pooled(v) for k, v in maps.items()}}
        for name, each in found.items():
            found[name] = tf.reduce_mean(tf.reshape(each, [-1, looks, each.shape[1]]), 1)
        return {**found, "harmonics": polar.harmonics(views)}

    def pose(self, images: tf.Tensor) -> tuple[Isometry, tf.Tensor]:
        """Returns what takes each upright thing at the origin to its pixels, and a confidence."""
        contrast = self._contrast(images)
        windows = self.finder.find(contrast)
        turns, confidence = self._turns(cut_out(contrast, windows))
        return turns._replace(shift=windows.centre), confidence

    def traits(self) -> Traits:
        decoded = Transformations("isometry", {"rotation": 180.0}) if self.templates else None
        return Traits(_FEATURES, decoded, mirrored=self.settings.flip)

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        return pose_signatures(self) if self.templates else {}

    def term_weights(self) -> dict[str, float]:
        posed = {"pose": self.settings.pose_weight, "template": 1.0} if self.templates else {}
        return {"contrastive": 1.0, **posed}

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        cutouts = self._cutouts(images)
        views, frames = self._views(cutouts, draws)
        maps = self.network(tf.concat(views, 0), training=training)
        contents = tf.split(self._content(maps, training), len(views))
        terms = {}
        if self.templates:
            pose, terms["template"] = self.templates.match(tf.stop_gradient(contents[0]), cutouts)
            logits = tf.split(self._pose_logits(maps), len(views))
            losses = map(pose_loss, logits, (frame.inverse().compose(pose) for frame in frames))
            terms["pose"] = tf.add_n(list(losses)) / len(views)
        if self.memory:
            own = _pooled(maps["block4"][: tf.shape(images)[0]])
            sparse = images[:, ::3, ::3]
            contents.append(self.memory.exchange(sparse, own, contents[0], draws, training))
        terms["contrastive"] = contrastive_loss(tf.stack(contents, 1), self.settings.temperature)
        return terms

    def pictures(self, images: tf.Tensor, draws: Draws) -> dict[str, list[tf.Tensor]]:
        cutouts = self._cutouts(images)
        views = [polar.sample(cutouts, polar.POINTS[None]), *self._views(cutouts, draws)[0]]
        grids = {"views": views}
        if self.templates:
            turns = self._turns(cutouts)[0]
            grids["upright"] = [views[0], polar.sample(cutouts, turns.apply(polar.POINTS))]
        return {
            name: [polar.unwrap(row, self.height) + self.background for row in rows]
            for name, rows in grids.items()
        }

    def diagnostics(self, images: tf.Tensor, draws: Draws) -> Tensors:
        return {"pose_confidence": tf.reduce_mean(self.pose(images)[1])} if self.templates else {}

    def _contrast(self, images: Any) -> tf.Tensor:
        return tf.cast(images, tf.float32) - self.background

    def _cutouts(self, images: tf.Tensor) -> tf.Tensor:
        contrast = self._contrast(images)
        return cut_out(contrast, self.finder.find(contrast))

    def _views(self, cutouts: tf.Tensor, draws: Draws) -> tuple[list[tf.Tensor], list[Isometry]]:
        """Returns a mild view and a strong one, and what takes their points to the cutouts'."""
        settings, views, frames = self.settings, [], []
        shading = settings.shading * (1 if self.colour or self.channels == 1 else _MEASURED)
        for share in _STRENGTHS:
            frames.append(Isometry.sample(draws, settings.flip))
            view = distorted(cutouts, frames[-1], draws, share * settings.distortion)
            views.append(shaded(view, draws, share * shading))
        return views, frames

    def _look(self, views: tf.Tensor) -> Tensors:
        """Returns the maps of every look at the views, [N · looks, ...]."""
        return self.network(polar.looks(views, self.mirrors), training=False)

    def _turns(self, cutouts: tf.Tensor) -> tuple[Isometry, tf.Tensor]:
        views, axis = polar.along_axis(cutouts)
        maps = self._look(views)
        found, confidence = read_pose(polar.join_looks(self._pose_logits(maps)))
        return axis.compose(found), confidence

    def _content(self, maps: Tensors, training: bool = False) -> tf.Tensor:
        return tf.math.l2_normalize(
            self.content_head(_pooled(maps["block4"]), training=training), 1
        )

    def _pose_logits(self, maps: Tensors) -> tf.Tensor:
        """Returns [N, spokes, mirrors]: each sector speaks for the poses that point into it."""
        return tf.reshape(self.pose_head(maps["block4"]), [-1, polar.SPOKES, self.mirrors])


def _pooled(maps: tf.Tensor) -> tf.Tensor:
    """Returns the greatest of [N, sectors, rings, c] round each ring: float32 [N, rings · c]."""
    peaks = tf.nn.max_pool2d(tf.cast(maps, tf.float32), (maps.shape[1], 1), 1, "VALID")
    return tf.reshape(peaks, [-1, maps.shape[2] * maps.shape[3]])
