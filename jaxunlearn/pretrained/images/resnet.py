"""timm's ResNets: their `config.json`, the network and the names of its weights."""

import dataclasses
import re
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxunlearn.core.errors import InputError, UnsupportedError, listed
from jaxunlearn.hub.weights import WeightMap, within
from jaxunlearn.nets.building import counts, require_size
from jaxunlearn.nets.layers import ConvNorm
from jaxunlearn.nets.linear import product
from jaxunlearn.nets.pooling import max_pool
from jaxunlearn.nets.residual import Block
from jaxunlearn.nets.winograd import winograd
from jaxunlearn.pretrained.images.preprocessing import Preprocessing, from_timm

_NAME = re.compile(r"resnet(?P<depth>\d+)(?P<variant>[cdst]?)|wide_resnet(?P<wide>50|101)_2")
# The blocks in each stage, and whether they are bottlenecks.
_DEPTHS = {
    "10": ((1, 1, 1, 1), False),
    "14": ((1, 1, 1, 1), True),
    "18": ((2, 2, 2, 2), False),
    "26": ((2, 2, 2, 2), True),
    "34": ((3, 4, 6, 3), False),
    "50": ((3, 4, 6, 3), True),
    "101": ((3, 4, 23, 3), True),
    "152": ((3, 8, 36, 3), True),
    "200": ((3, 24, 36, 3), True),
}
_STEMS = {"": (64,), "c": (32, 32, 64), "d": (32, 32, 64), "s": (64, 64, 128), "t": (24, 32, 64)}
# Of timm's `model_args`, those that we read, and those that leave the features as they are.
_ARGUMENTS = {"layers", "channels", "num_classes", "drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"}
_DEFAULTS = {"in_chans": 3, "global_pool": "avg", "output_stride": 32}
_ORDINALS = ("first", "second", "third")
_STAGES = ("layer1", "layer2", "layer3", "layer4")
_FLOAT = np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class ResNetConfig:
    """
    Attributes:
        stem: The width after each of the first convolutions: one of 7×7, or three of 3×3.
        layers, outputs, narrow: For each stage, its blocks, their width, and that inside them if they are bottlenecks.
    """

    preprocessing: Preprocessing
    stem: tuple[int, ...]
    layers: tuple[int, ...]
    outputs: tuple[int, ...]
    narrow: tuple[int | None, ...]
    shortcut: str

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> "ResNetConfig":
        name = settings.get("architecture")
        found = _NAME.fullmatch(str(name))
        if not found or (depth := found["depth"] or found["wide"]) not in _DEPTHS:
            raise UnsupportedError(
                f"timm's architecture {name!r} is not implemented. Use one of its ResNets, such as resnet18, "
                "resnet50, resnet50d or wide_resnet50_2, or pass a function that runs it as the encoder."
            )
        # Early files have no section for the preprocessing.
        arguments, pretrained = settings.get("model_args") or {}, settings.get("pretrained_cfg", settings)
        if not isinstance(arguments, dict) or not isinstance(pretrained, dict):
            raise InputError("model_args and pretrained_cfg in config.json must be JSON objects. Restore the file.")
        changed = {"global_pool": settings.get("global_pool") or "avg", **arguments}.items()
        if unknown := [f"{k}={v}" for k, v in changed if k not in _ARGUMENTS and (k, v) not in _DEFAULTS.items()]:
            raise UnsupportedError(
                f"config.json sets {listed(unknown)}, which is not implemented. Use a ResNet with timm's defaults."
            )
        (usual, bottleneck), variant = _DEPTHS[depth], found["variant"] or ""
        layers = counts("layers", arguments.get("layers", usual), fewest=4)
        widths = counts("channels", arguments.get("channels", (64, 128, 256, 512)), fewest=4)
        if len(layers) + len(widths) > 8:
            raise InputError(f"A ResNet has four stages, but config.json has layers {layers} and channels {widths}.")
        require_size("The last stage's width", 4 * max(widths))
        outputs = tuple(width * (4 if bottleneck else 1) for width in widths)
        narrow = tuple(width * (2 if found["wide"] else 1) if bottleneck else None for width in widths)
        shortcut = "average" if variant in ("d", "t") else "project"
        return cls(from_timm(pretrained), _STEMS[variant], layers, outputs, narrow, shortcut)

    @property
    def weight_map(self) -> WeightMap:
        deep = {"first": ("conv1.0", "conv1.1"), "second": ("conv1.3", "conv1.4"), "third": ("conv1.6", "bn1")}
        stem = deep if len(self.stem) > 1 else {"first": ("conv1", "bn1")}
        block = {ours: (f"conv{number}", f"bn{number}") for number, ours in enumerate(_ORDINALS, 1)}
        shift = int(self.shortcut == "average")  # timm counts the pooling as a layer
        block["shortcut"] = f"downsample.{shift}", f"downsample.{shift + 1}"
        names = within("stem/", "", _parts(stem))
        for stage in _STAGES:
            names |= within(f"stages/{stage}/*/", f"{stage}.*.", _parts(block))
        return WeightMap(names)


class ResNet(nnx.Module):
    """From preprocessed uint8 images to the mean of the last map."""

    def __init__(self, config: ResNetConfig) -> None:
        self.config, rngs = config, nnx.Rngs(0)
        size, pairs = 7 if len(config.stem) == 1 else 3, zip(_ORDINALS, pairwise((3, *config.stem)), strict=False)
        self.stem = nnx.Dict(
            {name: ConvNorm(*pair, size, 2 if name == "first" else 1, _FLOAT, rngs) for name, pair in pairs}
        )
        self.stages: nnx.Dict = nnx.Dict()
        inputs = config.stem[-1]
        for name, count, outputs, narrow in zip(_STAGES, config.layers, config.outputs, config.narrow, strict=True):
            block = partial(Block, dtype=_FLOAT, rngs=rngs, narrow=narrow, shortcut=config.shortcut)
            first = block(inputs, outputs, 1 if name == _STAGES[0] else 2)
            self.stages[name] = nnx.List([first, *(block(outputs, outputs, 1) for _ in range(1, count))])
            inputs = outputs
        for _, layer in nnx.iter_graph(self):
            if isinstance(layer, nnx.Conv) and (layer.kernel_size, layer.strides) == ((3, 3), 1):
                layer.conv_general_dilated = winograd

    def __call__(self, pixels: jax.Array) -> jax.Array:
        x = self.stem["first"](self.config.preprocessing.normalised(pixels))
        for name in _ORDINALS[1 : len(self.config.stem)]:
            x = self.stem[name](nnx.relu(x))
        x = nnx.relu(max_pool(x, 3))
        for name in _STAGES:
            for block in self.stages[name]:
                x = block(x)
        # As a product, because XLA's CPU backend would fuse the last stage into a `mean` and run it five times slower.
        return product("nhwc,hw->nc", x, jnp.full(x.shape[1:3], 1 / (x.shape[1] * x.shape[2]), jnp.float32))


def _parts(pairs: Mapping[str, tuple[str, str]]) -> dict[str, str]:
    """Their names for the two halves of each `ConvNorm`."""
    return {
        f"{ours}/{part}": name
        for ours, theirs in pairs.items()
        for part, name in zip(("conv", "norm"), theirs, strict=True)
    }
