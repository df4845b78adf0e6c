"""What every table of a config has in common."""

from typing import Any

import pydantic

from jaxunlearn.datasets.text import suggestion


class Section(pydantic.BaseModel):
    # Strict, so that `true` or "1" is never taken for a number.
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, table: Any) -> Any:
        if isinstance(table, dict) and (unknown := [key for key in table if key not in cls.model_fields]):
            raise ValueError(" ".join(f"Unknown key {key!r}. {suggestion(key, cls.model_fields)}" for key in unknown))
        return table
