"""ViT (Dosovitskiy et al., 2021) and DINOv2 (Oquab et al., 2024): `config.json`, the network and its weights' names."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxunlearn.core.errors import InputError, UnsupportedError, require_count, require_number
from jaxunlearn.core.limits import MOST_WIDTH
from jaxunlearn.hub.weights import WeightMap, within
from jaxunlearn.nets.linear import product, zeros
from jaxunlearn.nets.transformer import MOST_LAYERS, Block, BlockConfig, Norm, encoded, even_heads
from jaxunlearn.pretrained.images.preprocessing import Preprocessing, from_transformers
from jaxunlearn.pretrained.images.resampling import bicubic

# What transformers assumes for the settings that config.json leaves out.
_SHARED = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "image_size": 224, "qkv_bias": True}
DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {"patch_size": 16, "layer_norm_eps": 1e-12, "intermediate_size": 3072},
    "dinov2": {"patch_size": 14, "layer_norm_eps": 1e-6, "mlp_ratio": 4, "use_mask_token": True},
}
_UNSET = ("pruned_heads", "auto_map", "is_causal", "transformers_weights")
_OUTER = {
    "first_token": "embeddings.cls_token",
    "mask_token": "embeddings.mask_token",
    "positions": "embeddings.position_embeddings",
    "patches": "embeddings.patch_embeddings.projection",
    "norm": "layernorm",
}
_ATTENTION = {name: f"attention.attention.{name}" for name in ("query", "key", "value")}
_ATTENTION["output"] = "attention.output.dense"
_BLOCKS = {
    "vit": {
        "attention_norm": "layernorm_before",
        "mlp_norm": "layernorm_after",
        "up": "intermediate.dense",
        "down": "output.dense",
    },
    "dinov2": {
        "attention_norm": "norm1",
        "mlp_norm": "norm2",
        "attention_scale": "layer_scale1.lambda1",
        "mlp_scale": "layer_scale2.lambda1",
        "gate": "mlp.weights_in",
        "up": "mlp.fc1",
        "down": "mlp.fc2",
    },
}
_GATED = {"up": "mlp.weights_in", "down": "mlp.weights_out"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class VitConfig(BlockConfig):
    """
    Attributes:
        patch: A patch's height and width.
        grid: The patches down and across for which the checkpoint has positions.
        mask_token: Whether it has this weight from its pretraining. It is kept only to be written back.
    """

    family: str
    preprocessing: Preprocessing
    layers: int
    patch: tuple[int, ...]
    grid: tuple[int, ...]
    mask_token: bool

    @classmethod
    def read(cls, settings: Mapping[str, Any], processor: Mapping[str, Any]) -> "VitConfig":
        family = settings["model_type"]
        given, dino = {**_SHARED, **DEFAULTS[family], **settings}, family == "dinov2"
        for name in ("hidden_size", "num_attention_heads", "num_hidden_layers"):
            require_count(name, given[name], most=MOST_LAYERS if name == "num_hidden_layers" else MOST_WIDTH)
        heads = even_heads(given["hidden_size"], given["num_attention_heads"])
        for name, usual in {"num_channels": 3, "head_dim": heads["head_size"], **dict.fromkeys(_UNSET)}.items():
            if (given.get(name) or usual) != usual:
                raise UnsupportedError(f"{name} is {given[name]!r}, which is not implemented. Use another checkpoint.")
        preprocessing = from_transformers(processor, "Bit" if dino else "ViT")
        size, patch, crop = _pair("image_size", given), _pair("patch_size", given), preprocessing.crop
        grid = size[0] // patch[0], size[1] // patch[1]
        if (grid[0] != grid[1] if dino else crop != size) or min(*grid, crop[0] // patch[0], crop[1] // patch[1]) < 1:
            raise InputError(
                f"config.json calls for images of {size} in patches of {patch}, but the preprocessing gives {crop}. "
                "Use the preprocessor_config.json that was saved with these weights."
            )
        gated = dino and bool(given.get("use_swiglu_ffn"))
        return cls(
            **heads,
            inner=_dino_inner(given, gated) if dino else given["intermediate_size"],
            activation="silu" if gated else str(given.get("hidden_act", "gelu")),
            epsilon=given["layer_norm_eps"],
            causal=False,
            gated=gated,
            query_bias=bool(given["qkv_bias"]),
            layer_scale=dino,
            family=family,
            preprocessing=preprocessing,
            layers=given["num_hidden_layers"],
            patch=patch,
            grid=grid,
            mask_token=dino and bool(given["use_mask_token"]),
        )

    @property
    def weight_map(self) -> WeightMap:
        block = _ATTENTION | _BLOCKS[self.family] | (_GATED if self.gated else {})
        return WeightMap(_OUTER | within("blocks/*/", "encoder.layer.*.", block))


class Patches(nnx.Module):
    """A convolution whose stride is its size, and so one matrix product."""

    def __init__(self, config: VitConfig) -> None:
        self.kernel, self.bias = zeros(*config.patch, 3, config.width), zeros(config.width)

    def __call__(self, images: jax.Array) -> jax.Array:
        """[rows, down, across, width]. Pixels beyond the last whole patch are left out."""
        tall, wide, _, width = self.kernel.shape
        rows, down, across = len(images), images.shape[1] // tall, images.shape[2] // wide
        cut = images[:, : down * tall, : across * wide].reshape(rows, down, tall, across, -1).swapaxes(2, 3)
        x = product("ni,io->no", cut.reshape(rows * down * across, -1), self.kernel[...].reshape(-1, width))
        return (x + self.bias[...][None]).reshape(rows, down, across, width)


class Vit(nnx.Module):
    """From preprocessed uint8 images to the class token's features, or to the mean of the patches'."""

    def __init__(self, config: VitConfig, pooling: str) -> None:
        self.config, self.pooling = config, pooling
        self.patches = Patches(config)
        self.first_token = zeros(1, 1, config.width)
        self.mask_token = zeros(1, config.width) if config.mask_token else None
        self.positions = zeros(1, 1 + config.grid[0] * config.grid[1], config.width)
        self.blocks = nnx.List([Block(config) for _ in range(config.layers)])
        self.norm = Norm(config)

    def __call__(self, pixels: jax.Array) -> jax.Array:
        if self.pooling != "cls":
            return self.hidden(pixels)[:, 1:].mean(1)
        *earlier, last = self.blocks
        x = encoded(earlier, self._tokens(pixels))
        # Nothing reads the last block's patches, which are most of its work.
        first, _ = last(x.reshape(-1, x.shape[2]), jnp.zeros(x.shape[:2], int), None, lone=True)
        return self.norm(first)

    def hidden(self, pixels: jax.Array) -> jax.Array:
        """The last layer's features, [rows, tokens, width]. The class token comes first."""
        x = encoded(self.blocks, self._tokens(pixels))
        return self.norm(x.reshape(-1, x.shape[2])).reshape(x.shape)

    def _tokens(self, pixels: jax.Array) -> jax.Array:
        config, positions = self.config, self.positions[...]
        patches, grid = self.patches(config.preprocessing.normalised(pixels)), positions[0, 1:]
        grid = grid.reshape(*config.grid, -1)
        if grid.shape != patches.shape[1:]:
            down, across = (jnp.asarray(bicubic(*sides)) for sides in zip(config.grid, patches.shape[1:3], strict=True))
            grid = product("xw,ywc->yxc", across, product("yh,hwc->ywc", down, grid))
        first = jnp.repeat(self.first_token[...] + positions[:, :1], len(pixels), 0)
        return jnp.concatenate([first, (patches + grid[None]).reshape(len(pixels), -1, config.width)], 1)


def _pair(name: str, settings: Mapping[str, Any]) -> tuple[int, ...]:
    value = settings[name]
    sides = tuple(value) if isinstance(value, list) and len(value) == 2 else (value, value)
    for side in sides:
        require_count(name, side, most=MOST_WIDTH)
    return sides


def _dino_inner(settings: Mapping[str, Any], gated: bool) -> int:
    require_number("mlp_ratio", settings["mlp_ratio"])
    inner = int(settings["hidden_size"] * settings["mlp_ratio"])
    # With a gate, two thirds of the units keep the count of weights. They are rounded up to a multiple of 8.
    return -(-int(inner * 2 / 3) // 8) * 8 if gated else inner
