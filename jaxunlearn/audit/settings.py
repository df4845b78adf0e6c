"""The settings of an audit, which `evaluate` describes."""

import dataclasses

from jaxunlearn.core.errors import require_choice, require_count, require_number

_MOST_RELEARN_STEPS = 10_000


@dataclasses.dataclass(frozen=True)
class Settings:
    max_drop: float = 0.02
    max_loss_increase: float = 0.1
    alpha: float = 0.05
    internals: bool = True
    name_rows: bool = False
    pictures: bool = False
    seed: int = 0
    relearn_steps: int = 8

    def __post_init__(self) -> None:
        require_number("max_drop", self.max_drop, zero=True, below=1)
        require_number("max_loss_increase", self.max_loss_increase, zero=True)
        require_number("alpha", self.alpha, below=1)
        require_choice("internals", self.internals, (True, False))
        require_choice("name_rows", self.name_rows, (True, False))
        require_choice("pictures", self.pictures, (True, False))
        require_count("seed", self.seed, least=0)
        require_count("relearn_steps", self.relearn_steps, most=_MOST_RELEARN_STEPS)
