"""The affine equivariant autoencoder: f(T_σ x) ≈ f(x) + t(σ)."""

from collections.abc import Callable

import keras
import tensorflow as tf

from tf_equivariant.backbones import make_backbone
from tf_equivariant.draws import Draws
from tf_equivariant.geometry import affine_matrices, to_pixels, to_unit, warp
from tf_equivariant.geometry.affine import CODE_UNITS, IDENTITY, PARAMETER_NAMES
from tf_equivariant.geometry.warping import conform, to_uint8
from tf_equivariant.layers.distortion import bend, scribble, vary_brightness
from tf_equivariant.losses import contrastive_loss
from tf_equivariant.methods.autoencoders import AE, flatten, squared_error
from tf_equivariant.methods.method import Tensors
from tf_equivariant.methods.neighbours import NeighbourMemory
from tf_equivariant.replicas import gather_replicas
from tf_equivariant.settings import AEAESettings

_POSE = len(PARAMETER_NAMES)


@keras.saving.register_keras_serializable("tf_equivariant")
class AEAE(AE):
    """Objective (6), and further terms. The code's last five values are pose, the rest content."""

    settings_class = AEAESettings
    settings: AEAESettings

    def create_layers(self) -> None:
        settings, self.backbone, self.memory = self.settings, None, None
        if settings.backbone:
            self.backbone = make_backbone(
                settings.backbone,
                sync_batch_norm=settings.sync_batch_norm,
                dtype=self.dtype_policy,
                name="backbone",
            )
            self.backbone.check_size(*self.canvas_shape[:2])
        super().create_layers()
        if self.backbone:
            # The pose is to follow shifts of about 0.1, so it starts at that size.
            kernel = self.encoder.layers[-1].kernel
            kernel.assign(0.1 * kernel.value)
        if settings.contrastive_weight and settings.neighbours:
            self.memory = NeighbourMemory(
                settings.code_size - _POSE, settings.neighbours, name="memory"
            )

    @property
    def compares_examples(self) -> bool:
        settings = self.settings
        return any([settings.contrastive_weight, settings.slope_weight, settings.sync_batch_norm])

    def describe(self, canvases: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not self.backbone:
            return super().describe(canvases)
        return flatten([*self.backbone(255 * canvases, training=training).values()][-1])

    def code(self, descriptions: tf.Tensor) -> tf.Tensor:
        codes = super().code(descriptions)
        if not self.settings.contrastive_weight:
            return codes
        # That term ignores length, so a free content would meet equation (5) just by shrinking.
        return tf.concat([tf.math.l2_normalize(codes[:, :-_POSE], 1), codes[:, -_POSE:]], 1)

    def feature_maps(self, images: tf.Tensor) -> Tensors:
        maps = super().feature_maps(images)
        if self.backbone:
            maps = {**self.backbone(255 * self.canvas(images), training=False), **maps}
        return {**maps, "content": maps["code"][:, :-_POSE], "pose": maps["code"][:, -_POSE:]}

    def term_weights(self) -> dict[str, float]:
        settings = self.settings
        optional = {"slope": settings.slope_weight, "contrastive": settings.contrastive_weight}
        return {
            "reconstruction": settings.reconstruction_weight,
            "transformed_reconstruction": settings.reconstruction_weight,
            "shifted_reconstruction": settings.reconstruction_weight,
            "equivariance": settings.equivariance_weight,
            **{name: weight for name, weight in optional.items() if weight},
        }

    def terms(self, images: tf.Tensor, draws: Draws, training: bool) -> Tensors:
        views, parameters = self._views(images, draws)
        descriptions = self.describe(tf.concat(views, 0), training)
        codes = tf.split(self.code(descriptions), len(views))
        (clean, moved, *_), (code, moved_code, *_) = views, codes
        shift = self._shift(parameters)
        drawn = tf.split(self.decode(tf.concat([code, moved_code, code + shift], 0)), 3)
        terms = {
            "reconstruction": squared_error(clean, drawn[0]),
            "transformed_reconstruction": squared_error(moved, drawn[1]),
            "shifted_reconstruction": squared_error(moved, drawn[2]),
            "equivariance": squared_error(moved_code, code + shift),
        }
        if self.settings.slope_weight:
            lag = slope_error((moved_code - code)[:, -_POSE:], shift[:, -_POSE:])
            terms["slope"] = tf.fill(tf.shape(code)[:1], lag)
        if self.settings.contrastive_weight:
            contents = [each[:, :-_POSE] for each in codes]
            if self.memory:
                own = descriptions[: tf.shape(code)[0]]
                contents.append(self.memory.exchange(images, own, contents[0], draws, training))
            terms["contrastive"] = contrastive_loss(
                tf.stack(contents, 1), self.settings.temperature
            )
        return terms

    def diagnostics(self, images: tf.Tensor, draws: Draws) -> Tensors:
        error = self.terms(images, draws, training=False)["equivariance"]
        return {**super().diagnostics(images, draws), "equivariance_error": tf.reduce_mean(error)}

    def pictures(self, images: tf.Tensor, draws: Draws) -> dict[str, list[tf.Tensor]]:
        (clean, moved, *distorted), parameters = self._views(images, draws)
        code = self.encode(clean)
        shifted = self.decode(code + self._shift(parameters))
        grids = {
            "views": [moved, *distorted],
            "reconstructions": [clean, self.decode(code), moved, shifted],
        }
        size = self.settings.code_size
        for unit, name in enumerate(PARAMETER_NAMES, size - _POSE):
            steps = (-0.4, -0.2, 0.0, 0.2, 0.4)
            grids[f"sweep_{name}"] = [self.decode(code + s * tf.one_hot(unit, size)) for s in steps]
        return {name: [255 * row for row in rows] for name, rows in grids.items()}

    def endpoints(self) -> dict[str, Callable[..., Tensors]]:
        def whole(images: tf.Tensor) -> tf.Tensor:
            # Never cropped, since the results span the images as given.
            return self(conform(images, self.image_size, self.channels))

        def decode_transformation(source: tf.Tensor, target: tf.Tensor) -> Tensors:
            change = whole(target) - whole(source)
            parameters = change[:, -_POSE:] * CODE_UNITS + IDENTITY
            unit = to_unit(affine_matrices(parameters, self.image_size), self.image_size)
            matrix = to_pixels(unit, tf.shape(source)[1:3], tf.shape(target)[1:3])
            return {"matrix": matrix, "parameters": parameters}

        def transform(images: tf.Tensor, parameters: tf.Tensor) -> Tensors:
            drawn = self.decode(whole(images) + self._shift(parameters))
            border = self.settings.padding
            drawn = drawn[:, border : border + self.height, border : border + self.width]
            resized = tf.image.resize(255 * drawn, tf.shape(images)[1:3], antialias=True)
            return {"images": to_uint8(resized)}

        def encode_transformed(images: tf.Tensor, parameters: tf.Tensor) -> Tensors:
            # Moving the image before it is padded would cut off what the padding is there to keep.
            moved = self._move(self.canvas(self.resize(images)), parameters)
            return {"features": self.encode(moved)}

        return {fn.__name__: fn for fn in (decode_transformation, transform, encode_transformed)}

    def named_weights(self) -> dict[str, keras.Variable]:
        renamed = self.backbone.renamed_weights() if self.backbone else {}
        return {renamed.get(w.path, name): w for name, w in super().named_weights().items()}

    def _views(self, images: tf.Tensor, draws: Draws) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns the views, and the parameters σ from the first to the second.

        The views are the canvas, its move and, for the contrastive term, a distorted copy.
        """
        settings, clean, parameters = self.settings, self.canvas(images), self._draw(draws)
        views = [clean, self._move(clean, parameters)]
        if settings.contrastive_weight:
            marked = scribble(clean, draws, settings.stroke_chance)
            bent = bend(marked, draws, settings.elastic * min(self.image_size))
            moved = self._move(bent, self._draw(draws))
            views.append(vary_brightness(moved, draws, settings.brightness_range))
        return views, parameters

    def _draw(self, draws: Draws) -> tf.Tensor:
        return draws.uniform(_POSE, low=-1.0) * self.settings.ranges + IDENTITY

    def _move(self, canvases: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        return warp(canvases, affine_matrices(parameters, self.canvas_shape[:2]))

    def _shift(self, parameters: tf.Tensor) -> tf.Tensor:
        """t(σ), [N, code_size]: equation (10)."""
        pose = (parameters - IDENTITY) / CODE_UNITS
        return tf.pad(pose, [[0, 0], [self.settings.code_size - _POSE, 0]])


def slope_error(changes: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """Returns the part of the mean ‖changes − wanted‖² that is due to slopes other than 1.

    Both are [N, P], and the slopes are the global batch's. Least squares alone makes an unsure
    unit fall short of its target.
    """
    changes, wanted = tf.unstack(gather_replicas(tf.stack([changes, wanted], 1))[0], axis=1)
    along = tf.reduce_mean((changes - wanted) * wanted, 0)
    return tf.reduce_sum(tf.math.divide_no_nan(along**2, tf.reduce_mean(wanted**2, 0)))
