"""Several adapters on one base as one language model, in which one of them answers each prompt."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError
from jaxunlearn.core.history import History
from jaxunlearn.core.models.model import CHUNK_ROWS
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.routing import Router, counted
from jaxunlearn.lm.inference.texts import shards_of, unpacked
from jaxunlearn.lm.lora.adding import has_adapter
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.tokens import checked

_FIELDS = [field.name for field in dataclasses.fields(LanguageModel)]


class Routed(LanguageModel):
    """What a SISA ensemble of adapters answers with. `params` has the adapters by shard."""

    @classmethod
    def of(cls, members: Mapping[int, LanguageModel], profiles: Mapping[int, np.ndarray]) -> "Routed":
        return cls.with_router(members, Router.of(profiles))

    @classmethod
    def with_router(cls, members: Mapping[int, LanguageModel], router: Router) -> "Routed":
        first, params = next(iter(members.values())), {shard: member.params for shard, member in members.items()}
        return cls(**_fields(first, params=params, state=first.state | {"router": router}))

    @property
    def router(self) -> Router:
        return self.state["router"]

    def member(self, shard: int) -> LanguageModel:
        if shard not in self.params:
            raise InputError(f"The shards that have an adapter are {sorted(self.params)}, not {shard!r}.")
        state = {name: part for name, part in self.state.items() if name != "router"}
        history = History(earlier=self.history.tunings)
        return LanguageModel(**_fields(self, params=self.params[shard], state=state, history=history))

    def routes(self, data: Dataset) -> np.ndarray:
        """The shard that answers each row's first prompt."""
        return np.array([shards_of(self, text)[0] for text in texts_of(self, data)], int)

    def logits(self, x: Any) -> Any:
        """At each token, those of the shard that would answer a prompt that ends there."""
        tokens = checked(self.config, x)
        if batches.is_traced((tokens, self.params, self.state)):
            self.decoder()
        if tokens.ndim == 1:
            return self.logits(tokens[None])[0]
        shards = np.reshape([self.router.after_each(row) for row in tokens], tokens.shape)
        logits = np.zeros((*tokens.shape, self.config.vocabulary), np.float32)
        for shard in np.unique(shards).tolist():
            rows = (own := shards == shard).any(axis=1)
            logits[own] = self.member(shard).logits(tokens[rows])[own[rows]]
        return logits

    def decoder(self) -> NoReturn:
        raise UnsupportedError(
            "This model is several adapters, and each prompt chooses one outside any compiled program. So it cannot "
            "be trained, merged or traced as one network. Use model.member(shard) for one of them."
        )

    def apply(self, *arguments: Any, **options: Any) -> NoReturn:
        self.decoder()

    def alternatives(self, change: Change | None) -> str:
        return "ju.sisa.Replay() on the ensemble that was exported, which ju.load(folder, recipe=recipe) opens"


def profile(member: LanguageModel, rows: Dataset) -> np.ndarray:
    """What the router keeps of a shard's rows: their prompts and their answers count alike."""
    if not has_adapter(member) or isinstance(member, Routed):
        raise InputError(
            "The shards of a language model are adapters on one frozen base. Make the recipe's build(key) return "
            "ju.lm.with_lora(base, rank=8, key=key)."
        )
    chunks = rows.chunks(CHUNK_ROWS) if len(rows) else ()
    return counted(text.tokens for _, batch in chunks for text in unpacked(member, batch))


def _fields(model: LanguageModel, **others: Any) -> dict[str, Any]:
    return {name: getattr(model, name) for name in _FIELDS} | others
