"""The shape of a decoder."""

import dataclasses

from jaxunlearn.core.errors import require_count, require_number
from jaxunlearn.core.limits import MOST_WIDTH
from jaxunlearn.nets.rotary import Rotary
from jaxunlearn.nets.transformer import BlockConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(BlockConfig):
    """Everything in which the architectures differ.

    Attributes:
        family: The `model_type` of the checkpoint.
        context: The most tokens that the model reads at once.
        embedding: The width of the token embeddings, which are projected if it is not `width`.
        windows: For each layer, how many tokens it attends to, the current one included; None is all.
        scales: For each layer, the factor on its attention scores; None is 1/√(head size).
        rotaries: For each layer, its rotary positions; None if positions are learned.
        position_offset: The row of the learned table that holds position 0.
        tied: Whether the output layer is the embedding table.
        scaled_embedding: Whether a token's embedding is multiplied by √width on its way in.
        logit_cap: The c in c · tanh(logits / c), if the logits are capped.
    """

    family: str
    vocabulary: int
    context: int
    embedding: int
    windows: tuple[int | None, ...]
    scales: tuple[float | None, ...]
    rotaries: tuple[Rotary | None, ...]
    tied: bool
    position_offset: int = 0
    final_norm: bool = True
    scaled_embedding: bool = False
    logit_cap: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("vocabulary", "context", "embedding", "layers"):
            require_count(name, getattr(self, name), most=MOST_WIDTH)
        for window in self.windows:
            require_count("The size of a window", 1 if window is None else window, most=MOST_WIDTH)
        if self.logit_cap is not None:
            require_number("The cap on the logits", self.logit_cap)

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def steady_context(self) -> int:
        """The most tokens whose outputs do not depend on how many follow, and so on padding.

        It is less than `context` only under LongRoPE, which reads all of a longer sequence with other frequencies.
        """
        return min([self.context, *(each.switch for each in self.rotaries if each and each.switch)])
