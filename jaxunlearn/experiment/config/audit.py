"""`[audit]`: how many models a run trains to judge its methods by, and what the reports may hold."""

from pathlib import Path
from typing import Annotated, Self

import pydantic
from pydantic import Field

from jaxunlearn.audit.reference_models.training import MOST_MODELS
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError
from jaxunlearn.experiment.config.section import Section

_Count = Annotated[int, Field(ge=0, le=MOST_MODELS)]


class AuditSettings(Section):
    references: _Count = 8
    shadows: _Count = 0
    reruns: _Count = 0
    internals: bool = True
    # Unset, they stay out of the recorded config, which then still equals that of an earlier run.
    name_rows: bool | None = None
    pictures: bool | None = None
    cache: Annotated[str, Field(min_length=1)] | None = None

    @pydantic.model_validator(mode="after")
    def _require_usable_counts(self) -> Self:
        if self.shadows % 2 or self.shadows == 2:
            raise ValueError(
                f"shadows must be 0, or even and at least 4 so that each row is in half of them; not {self.shadows}."
            )
        if self.shadows and not self.references:
            raise ValueError("Attacks with shadows are judged against references, but references = 0. Raise it.")
        if self.reruns and (self.reruns < 2 or self.references < 6):
            raise ValueError(
                f"The NeurIPS score needs at least 2 reruns and 6 references, not {self.reruns} and {self.references}. "
                "Raise them, or set reruns = 0."
            )
        return self

    def check(self, change: Change) -> None:
        if self.shadows and (change.classes or len(change.replacement)):
            raise InputError(
                f"audit.shadows is {self.shadows}, but shadow models serve only a request that deletes rows or "
                "subjects. Set it to 0."
            )

    def cache_folder(self, start: Path) -> Path | None:
        """The cache, made now so that a folder that cannot be written shows before any training."""
        if self.cache is None:
            return None
        try:
            # Absolute, so that a folder called "~" is not later taken for the home folder.
            (folder := (start / Path(self.cache).expanduser()).absolute()).mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"audit.cache must be a folder, but {error}. Choose another path.") from error
        return folder
