"""The decoder with an adapter on some of its linear layers.

The base keeps the tree of a plain model's weights. The adapter's tree has the same paths, as in
`params["blocks"][0]["up"]["lora_A"]`. A rank is read from the factors' shapes, so it is no part of the function.
"""

import dataclasses
from functools import cache
from typing import Any, TypeAlias

from flax import nnx
from flax.traverse_util import flatten_dict

from jaxunlearn.lm.hub.weights import layout
from jaxunlearn.lm.transformer.config import Config
from jaxunlearn.lm.transformer.decoder import abstract
from jaxunlearn.nets import lora
from jaxunlearn.nets.linear import Linear

Path: TypeAlias = tuple[str | int, ...]


@dataclasses.dataclass(frozen=True)
class AdaptedDecoder(lora.Adapted):
    """`scales` has the path of each layer with an adapter, and the factor on that adapter's product."""

    scales: tuple[tuple[Path, float], ...]

    def __hash__(self) -> int:
        return super().__hash__()

    def module(self, params: Any, state: Any, *, train: bool = False) -> Any:
        decoder = super().module({}, state)
        modules = dict(nnx.iter_graph(decoder))
        for path, factors in self.factors(params).items():
            setattr(modules[path[:-1]], str(path[-1]), lora.LoraLinear(modules[path], *factors))
        return decoder

    def factors(self, params: Any) -> dict[Path, tuple[Any, Any, float]]:
        """A, B and the scale of each layer that has them."""
        flat = flatten_dict(params)
        return {path: (flat[*path, "lora_A"], flat[*path, "lora_B"], scale) for path, scale in self.scales}


@cache
def projections(config: Config) -> dict[Path, str]:
    """The layers that can take an adapter, with their names in the checkpoint, as "model.layers.0.mlp.up_proj"."""
    forward, shapes = abstract(config)
    modules = nnx.iter_graph(forward.module(shapes, {}))
    paths: list[Any] = [path for path, module in modules if isinstance(module, Linear)]
    return {path: layout(config).name("/".join(map(str, path))) for path in paths}
