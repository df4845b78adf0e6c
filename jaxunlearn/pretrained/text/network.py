"""One network for BERT, DistilBERT, RoBERTa and XLM-R."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jaxunlearn.core.errors import require_count
from jaxunlearn.core.limits import MOST_WIDTH
from jaxunlearn.nets.linear import zeros
from jaxunlearn.nets.transformer import MOST_LAYERS, Block, BlockConfig, Norm, encoded

# The id that fills a row of tokens after its text. It is in no vocabulary, so the row carries its own mask.
PADDING = -1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(BlockConfig):
    """
    Attributes:
        positions, segments: The rows of those two tables.
        skipped: RoBERTa's id for padding. Such a token takes this row of the positions, and the others count from it.
    """

    vocabulary: int
    layers: int
    positions: int
    segments: int
    skipped: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("The number of layers", self.layers, most=MOST_LAYERS)
        require_count("type_vocab_size", self.segments, least=0, most=MOST_WIDTH)
        require_count("pad_token_id", self.skipped or 0, least=0)
        for name in ("vocabulary", "positions", "context"):
            require_count(name, getattr(self, name), most=MOST_WIDTH)

    @property
    def context(self) -> int:
        """The most tokens that it reads."""
        return self.positions if self.skipped is None else self.positions - self.skipped - 1


class Bert(nnx.Module):
    def __init__(self, config: Config, pooling: str, normalized: bool) -> None:
        self.config, self.pooling, self.normalized = config, pooling, normalized
        self.embedding = zeros(config.vocabulary, config.width)
        self.positions = zeros(config.positions, config.width)
        self.segments = zeros(config.segments, config.width) if config.segments else None
        self.norm = Norm(config)
        self.blocks = nnx.List([Block(config) for _ in range(config.layers)])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """A feature vector for each row of `tokens`, which has `PADDING` on its right."""
        hidden, mask = self.hidden(tokens), (tokens != PADDING)[:, :, None]
        if self.pooling == "cls":
            pooled = hidden[:, 0]
        else:
            pooled = jnp.where(mask, hidden, 0).sum(1) / jnp.maximum(mask.sum(1, dtype=hidden.dtype), 1)
        if not self.normalized:
            return pooled
        return pooled / jnp.sqrt(jnp.maximum(jnp.square(pooled).sum(-1, keepdims=True), 1e-24))

    def hidden(self, tokens: jax.Array) -> jax.Array:
        """The last layer's features, [rows, tokens, width]."""
        positions = jnp.arange(tokens.shape[1])[None]
        if (skipped := self.config.skipped) is not None:
            positions = skipped + jnp.where(tokens == skipped, 0, jnp.cumsum(tokens != skipped, 1))
        x = jnp.take(self.embedding[...], tokens, axis=0, mode="clip").astype(jnp.float32)
        x = x if self.segments is None else x + self.segments[...][None, :1].astype(x.dtype)
        x = x + jnp.take(self.positions[...], positions, axis=0, mode="clip").astype(x.dtype)
        return encoded(self.blocks, self.norm(x.reshape(tokens.size, -1)).reshape(x.shape), tokens != PADDING)
