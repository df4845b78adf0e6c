"""A config with a `[tofu]` table."""

import inspect
from typing import Annotated, Any, Literal, Self

import jax
import optax
import pydantic
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from jaxunlearn.core.method import Method, require_method
from jaxunlearn.core.text import suggestion
from jaxunlearn.experiment.config.file import Seeded
from jaxunlearn.experiment.config.methods import NO_UPDATE, RETRAIN, public_methods, require_distinct_titles
from jaxunlearn.experiment.config.optimizers import Fraction
from jaxunlearn.experiment.config.section import Repeats, Section, imported, require_settings

EXACT = "exact adapters"
QUESTION = "{question}"


class Benchmark(Section):
    """Which rows are used. Each count takes the first so many, and by default all."""

    folder: str = "tofu"
    split: Literal["forget01", "forget05", "forget10"]
    forget_authors: PositiveInt | None = None
    retain_authors: PositiveInt | None = None
    # Spread evenly over the retained authors that have wrong answers.
    retain_questions: PositiveInt | None = None
    general_questions: PositiveInt | None = None
    max_new_tokens: Annotated[int, Field(gt=0, le=4096)] = 200
    # Of the tuned model, on the forgotten and on the retained authors. Below it there is little to forget.
    least_rouge: Fraction = 0.7


class Checkpoint(Section):
    name: str
    revision: str | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"
    system: str | None = None
    chat_options: dict[str, pydantic.JsonValue] | None = None
    # In place of the chat template.
    prompt: str | None = None

    @pydantic.model_validator(mode="after")
    def _require_one_format(self) -> Self:
        if self.prompt is not None and self.prompt.count(QUESTION) != 1:
            raise ValueError(f"prompt must hold {QUESTION} once.")
        if self.prompt is not None and (self.system, self.chat_options) != (None, None):
            raise ValueError("system and chat_options are for the chat template, which prompt replaces. Set only one.")
        return self


class Tuning(Section):
    """AdamW, at a rate that rises over the `warmup` share of the steps and then falls in a line to zero."""

    lora_rank: PositiveInt | None = None
    epochs: Repeats
    batch_size: PositiveInt
    learning_rate: PositiveFloat
    weight_decay: NonNegativeFloat = 0.0
    warmup: Fraction = 0.1
    beta2: Fraction = 0.999

    def optimizer(self, steps: int) -> optax.GradientTransformation:
        rise, peak = int(self.warmup * steps), self.learning_rate
        parts = [optax.linear_schedule(peak / (rise + 1), peak, rise), optax.linear_schedule(peak, 0.0, steps - rise)]
        rate = optax.join_schedules(parts, [rise])
        adam = optax.adamw(rate, b2=self.beta2, weight_decay=self.weight_decay, mask=_matrices)
        return optax.chain(optax.clip_by_global_norm(1.0), adam)


class Exact(Section):
    shards: Annotated[int, Field(ge=2)]
    # By default, that of the single model.
    tuning: Tuning | None = None


class Entry(Section):
    """A method of `ju.lm`, with `settings` laid over its published ones; or the user's own, as "module:Class"."""

    name: str
    label: str | None = None
    settings: dict[str, pydantic.JsonValue] = Field(default_factory=dict)

    @property
    def title(self) -> str:
        return self.label or self.name

    @pydantic.model_validator(mode="after")
    def _require_buildable(self) -> Self:
        if "validation" in self.build().needs:
            raise ValueError(f"With these settings {self.name} needs validation texts, which TOFU does not have.")
        return self

    def build(self) -> Method:
        known = public_methods(["lm"])
        if ":" not in self.name and self.name not in known:
            raise ValueError(f"Unknown method {self.name!r}. {suggestion(self.name, known)}")
        kind = known.get(self.name) or imported(self.name)
        require_settings(self.name, inspect.signature(kind).parameters.values(), self.settings)
        require_method(method := getattr(kind, "published", kind)(**self.settings))
        return method


class TofuConfig(Seeded):
    tofu: Benchmark
    model: Checkpoint
    tuning: Tuning
    exact: Exact | None = None
    methods: Annotated[list[Entry], Field(max_length=50)] = Field(default_factory=list)

    @property
    def shard_tuning(self) -> Tuning:
        return (self.exact and self.exact.tuning) or self.tuning

    @pydantic.model_validator(mode="after")
    def _require_distinct_titles(self) -> Self:
        require_distinct_titles([NO_UPDATE, RETRAIN, EXACT, *(entry.title for entry in self.methods)])
        return self

    @pydantic.model_validator(mode="after")
    def _require_adapters(self) -> Self:
        if self.exact is not None and self.shard_tuning.lora_rank is None:
            raise ValueError("Exact adapters need a lora_rank. Set one in [tuning], or in [exact.tuning].")
        return self


def _matrices(params: Any) -> Any:
    """Norms and biases do not decay."""
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)
