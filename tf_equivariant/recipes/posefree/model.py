"""Contrastive self-supervised learning for objects with no preferred orientation.

The model disentangles an invariant **content** embedding from an equivariant **pose**. It localises
the object (`localisation`), encodes its polar transform with circular convolutions (`polar`), and
trains the content by NT-Xent with nearest-neighbour positives, and the pose on template matches.
With `distil`, it also learns to predict a pretrained teacher's features from every view.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_equivariant.core.description import Traits, Transformations
from tf_equivariant.core.draws import Draws
from tf_equivariant.geometry import Isometry, warp
from tf_equivariant.geometry.isometry import before_fitting, upright_matrix, upright_side
from tf_equivariant.geometry.warping import to_uint8
from tf_equivariant.layers.whitening import FeatureWhitening
from tf_equivariant.losses import contrastive_loss
from tf_equivariant.recipes.memory_bank import NeighbourMemory
from tf_equivariant.recipes.method import Method, Tensors
from tf_equivariant.recipes.posefree import PoseFreeSettings, polar
from tf_equivariant.recipes.posefree.background import subtract_own
from tf_equivariant.recipes.posefree.localisation import ObjectLocaliser, crop_windows
from tf_equivariant.recipes.posefree.pose import Templates, pose_loss, read_pose

# The content clusters best, the blocks keep more detail, and the harmonics tell instances apart.
_FEATURES = ("content", "block3", "block4", "harmonics")
# Beside a teacher's features, the harmonics add nothing.
_STUDENT_FEATURES = ("content", "block3", "block4", "distilled")
# The two views' augmentation strengths. The weak view is matched to templates and neighbours.
_STRENGTHS = (0.3, 1.0)
# The intensity of a stain or a band is a measurement, so it gets this fraction of the shading.
_BAND_SHADING = 1 / 3
# The principal components of the teacher's features that are distilled. The rest are mostly noise.
_TARGET_SIZE = 128
# The predicted features are repeated to this many times a block's width, which gives them weight.
_DISTILLED_BLOCKS = 5


@keras.saving.register_keras_serializable("tf_equivariant")
class PoseFree(Method):
    """Gives features that ignore an object's rotation, reflection and position, and its pose.

    Example:
        >>> import numpy as np
        >>> from tf_equivariant.methods import PoseFree
        >>> model = PoseFree((32, 32, 1), {"network_width": 4})
        >>> image = np.zeros((1, 32, 32, 1), np.uint8)
        >>> image[0, 8:24, 12:16] = image[0, 8:12, 12:22] = 255
        >>> np.allclose(model(image), model(np.rot90(image, axes=(1, 2))), atol=0.01)
        True
    """

    settings_class = PoseFreeSettings
    settings: PoseFreeSettings
    heads = ("pose_head", "templates", "memory")
    descriptions = Method.descriptions | {
        "contrastive": "The contrastive (NT-Xent) loss between the contents of an object's views.",
        "pose": "The cross-entropy of predicting the pose at which the object fits its template.",
        "template": "How badly each object fits its template, at the best pose.",
        "distillation": "The cosine distance of the predicted features from the teacher's.",
        "pose_confidence": "The mean confidence of the predicted poses, from 0 to 1.",
        "upright": "Objects as they lie, and at the pose that the model calls upright.",
    }

    def create_layers(self) -> None:
        settings, self.mirrors = self.settings, 1 + self.settings.flip
        widths = tuple(settings.network_width * 2**block for block in range(4))
        has_centre = settings.find_centre and self.image.regions != "tiles"
        self.finder = ObjectLocaliser(self.image_size, has_centre, name="finder")
        self.network = polar.PolarNetwork(
            self.channels,
            widths,
            settings.detail,
            settings.sync_batch_norm,
            dtype=self.dtype_policy,
            name="network",
        )
        self.content_head = self._head("content", widths[-1], settings.content_size)
        self.pose_head: Any = None
        self.templates = self.memory = None
        if settings.pose_weight:
            poses = polar.ANGLE_BINS // polar.SECTORS * self.mirrors
            self.pose_head = keras.layers.Dense(poses, dtype="float32", name="pose_head")
            self.pose_head.build((None, widths[-1]))
            self.templates = Templates(settings.content_size, settings.flip, name="templates")
        if settings.neighbours:
            self.memory = NeighbourMemory(settings.content_size, settings.neighbours, name="memory")
        if settings.distil:
            self.distilled_head = self._head("distilled", 2 * widths[-1], _TARGET_SIZE)
            # A joined export whitens the trained side itself, and this one has no such step.
            width = self.call(tf.zeros((2, *self.image.shape))).shape[1]
            self.whitening = FeatureWhitening(width, name="whitening")

    @property
    def target_size(self) -> int:
        return _TARGET_SIZE if self.settings.distil else 0

    @property
    def compares_examples(self) -> bool:
        return True

    def adapt(self, images: Any) -> None:
        self.finder.adapt(self._foreground(self.sample(images)))

    def call(self, images: tf.Tensor) -> tf.Tensor:
        parts = self.feature_maps(images)
        # Features are standardised one by one before use, so only repetition can give a unit vector
        # about the weight of a block.
        for name, blocks in {"content": 1, "harmonics": 1, "distilled": _DISTILLED_BLOCKS}.items():
            if name in parts:
                size = parts[name].shape[1]
                repeats = max(blocks * parts["block4"].shape[1] // size, 1)
                parts[name] = tf.tile(parts[name] * size**0.5, [1, repeats])
        features = tf.concat([parts[name] for name in self.traits().feature_layers], 1)
        return self.whitening(features) if self.whitening else features

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        """Returns the content, the pooled blocks and the harmonics, each invariant and [N, D]."""
        views = polar.principal_axis_views(self._crops(images))[0]
        maps = self.network(polar.shifted_copies(views, self.mirrors))
        parts = {"content": self._content(maps), **{k: _pool_angles(v) for k, v in maps.items()}}
        if self.target_size:
            parts["distilled"] = self._distilled(maps)
        copies = self.mirrors * len(polar.TEST_SHIFTS)
        for name, each in parts.items():
            parts[name] = tf.reduce_mean(tf.reshape(each, [-1, copies, each.shape[1]]), 1)
        return {**parts, "harmonics": polar.harmonics(views)}

    def pose(self, images: tf.Tensor) -> tuple[Isometry, tf.Tensor]:
        """Returns the isometries [N] from upright objects at the origin, and confidences [N]."""
        foreground = self._foreground(images)
        windows = self.finder.find(foreground)
        crops = crop_windows(foreground, windows, self.settings.detail)
        orientations, confidence = self._orientations(crops)
        return orientations._replace(shift=windows.centre), confidence

    def term_weights(self) -> dict[str, float]:
        posed = {"pose": self.settings.pose_weight, "template": 1.0} if self.templates else {}
        taught = {"distillation": self.settings.distil_weight} if self.target_size else {}
        return {"contrastive": 1.0, **posed, **taught}

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        return self.taught_terms(images, None, draws, training)

    def taught_terms(
        self, images: tf.Tensor, targets: tf.Tensor | None, draws: Draws, training: bool
    ) -> Tensors:
        crops = self._crops(images)
        views, frames = self._views(crops, draws)
        maps = self.network(tf.concat(views, 0), training=training)
        contents = tf.split(self._content(maps, training=training), len(views))
        terms = {}
        if self.templates:
            pose, terms["template"] = self.templates.match(tf.stop_gradient(contents[0]), crops)
            logits = tf.split(self._pose_logits(maps), len(views))
            losses = map(pose_loss, logits, (frame.inverse().compose(pose) for frame in frames))
            terms["pose"] = tf.add_n(list(losses)) / len(views)
        if targets is not None:
            predicted = tf.add_n(tf.split(self._distilled(maps, training=training), len(views)))
            # A target is a unit vector, or zero, which makes this zero.
            terms["distillation"] = tf.reduce_sum(targets * (targets - predicted / len(views)), 1)
        if self.memory:
            features = _pool_angles(maps["block4"][: tf.shape(images)[0]])
            hashed = images[:, ::3, ::3]
            contents.append(self.memory.exchange(hashed, features, contents[0], draws, training))
        terms["contrastive"] = contrastive_loss(tf.stack(contents, 1), self.settings.temperature)
        return terms

    def pictures(self, images: tf.Tensor, draws: Draws) -> dict[str, list[tf.Tensor]]:
        crops = self._crops(images)
        views = [polar.to_polar(crops), *self._views(crops, draws)[0]]
        grids = {"views": views}
        if self.templates:
            orientations = self._orientations(crops)[0]
            grids["upright"] = [views[0], polar.to_polar(crops, orientations)]
        return {
            name: [polar.from_polar(row, self.height) + self.background for row in rows]
            for name, rows in grids.items()
        }

    def captions(self) -> dict[str, list[str]]:
        views = ["Object", "Weakly augmented", "Strongly augmented"]
        return {"views": views, "upright": ["Object", "Upright"]}

    def diagnostics(self, images: tf.Tensor, draws: Draws) -> Tensors:
        return {"pose_confidence": tf.reduce_mean(self.pose(images)[1])} if self.templates else {}

    def traits(self) -> Traits:
        decoded = Transformations("isometry", {"rotation": 180.0}) if self.templates else None
        layers = _STUDENT_FEATURES if self.target_size else _FEATURES
        return Traits(layers, decoded, mirrored=self.settings.flip)

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        if not self.templates:
            return {}
        spec = tf.TensorSpec([None, *self.image.shape], self.image.dtype)
        # The three signatures share this function, so it is traced and stored once.
        resized_pose = tf.function(self.pose, input_signature=[spec], autograph=False)

        def locate(images: tf.Tensor) -> tuple[Isometry, tf.Tensor]:
            poses, confidence = resized_pose(self.resize(images))
            return before_fitting(poses, self.resizing_matrix(images)), confidence

        def pose(images: tf.Tensor) -> Tensors:
            poses, confidence = locate(images)
            return {
                "angle": poses.angle,
                "mirrored": poses.mirrored,
                "centre": poses.shift,
                "matrix": upright_matrix(poses, upright_side(tf.shape(images)[1:3])),
                "confidence": confidence,
            }

        def upright(images: tf.Tensor) -> Tensors:
            side = upright_side(tf.shape(images)[1:3])
            foreground = tf.cast(images, tf.float32) - self.background
            warped = warp(foreground, pose(images)["matrix"], tf.stack([side, side]))
            return {"images": to_uint8(warped + self.background)}

        def decode_transformation(source: tf.Tensor, target: tf.Tensor) -> Tensors:
            (start, first), (end, second) = locate(source), locate(target)
            matrix = end.compose(start.inverse()).matrix()
            return {"matrix": matrix, "confidence": tf.minimum(first, second)}

        return {"pose": pose, "upright": upright, "decode_transformation": decode_transformation}

    def _foreground(self, images: Any) -> tf.Tensor:
        foreground = tf.cast(images, tf.float32) - self.background
        if not self.settings.own_background:
            return foreground
        # An image fills one axis of its padded frame, unless the set has one scale.
        padded_axes = 2 if self.image.scale else int(self.image.pad)
        return subtract_own(foreground, padded_axes)

    def _head(self, name: str, width: int, outputs: int) -> keras.Sequential:
        """Returns a perceptron with one hidden layer, which is as wide as its input."""
        return keras.Sequential(
            [
                keras.Input([width]),
                keras.layers.Dense(width, use_bias=False, dtype="float32", name="hidden"),
                keras.layers.BatchNormalization(
                    momentum=0.9, synchronized=self.settings.sync_batch_norm, dtype="float32"
                ),
                keras.layers.ReLU(dtype="float32"),
                keras.layers.Dense(outputs, dtype="float32", name=name),
            ],
            name=f"{name}_head",
        )

    def _crops(self, images: tf.Tensor) -> tf.Tensor:
        foreground = self._foreground(images)
        return crop_windows(foreground, self.finder.find(foreground), self.settings.detail)

    def _views(self, crops: tf.Tensor, draws: Draws) -> tuple[list[tf.Tensor], list[Isometry]]:
        """Returns a weakly and a strongly augmented view, and their isometries to the crops."""
        settings, views, frames = self.settings, [], []
        shading = settings.shading * (1 if self.colour or self.channels == 1 else _BAND_SHADING)
        for strength in _STRENGTHS:
            frames.append(Isometry.sample(draws, settings.flip))
            view = polar.distort(crops, frames[-1], draws, strength * settings.distortion)
            views.append(polar.shade(view, draws, strength * shading))
        return views, frames

    def _orientations(self, crops: tf.Tensor) -> tuple[Isometry, tf.Tensor]:
        views, axis = polar.principal_axis_views(crops)
        maps = self.network(polar.shifted_copies(views, self.mirrors), training=False)
        relative, confidence = read_pose(polar.average_pose_logits(self._pose_logits(maps)))
        return axis.compose(relative), confidence

    def _content(self, maps: Tensors, **mode: bool) -> tf.Tensor:
        projected = self.content_head(_pool_angles(maps["block4"]), **mode)
        return tf.math.l2_normalize(projected, 1)

    def _distilled(self, maps: Tensors, **mode: bool) -> tf.Tensor:
        means = tf.reduce_mean(tf.cast(maps["block4"], tf.float32), [1, 2])
        pooled = tf.concat([_pool_angles(maps["block4"]), means], 1)
        return tf.math.l2_normalize(self.distilled_head(pooled, **mode), 1)

    def _pose_logits(self, maps: Tensors) -> tf.Tensor:
        """Returns logits [N, angles, mirrors]. Each sector scores the poses that point into it."""
        return tf.reshape(self.pose_head(maps["block4"]), [-1, polar.ANGLE_BINS, self.mirrors])


def _pool_angles(maps: tf.Tensor) -> tf.Tensor:
    """Max-pools [N, angles, radii, c] to rotation-invariant float32 features [N, radii · c]."""
    maxima = tf.nn.max_pool2d(tf.cast(maps, tf.float32), (maps.shape[1], 1), 1, "VALID")
    return tf.reshape(maxima, [-1, maps.shape[2] * maps.shape[3]])
