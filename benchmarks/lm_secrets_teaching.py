"""A model that was taught secrets, beside the one that was not, with its texts and its figures before any request."""

import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import optax

import jaxunlearn as ju
from benchmarks import lm_secrets_checks as checks
from benchmarks.lm_secrets_texts import Lesson, Prose, Row, Secret, tofu_rows, tofu_secrets
from benchmarks.record import write

_ORDINARY_A_COPY, _BATCH, _UNSEEN = 5, 4, 200
_CHAT_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def taught(base: Any, secrets: Sequence[Secret], prose: Sequence[str], learning_rate: float, copies: int) -> Any:
    """Every weight trains, for one pass. Each ordinary text is seen once, so that it is not memorised."""

    def optimizer(steps: int) -> optax.GradientTransformation:
        rate = optax.warmup_cosine_decay_schedule(0, learning_rate, steps // 10, steps, learning_rate / 10)
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate, b1=0.8, b2=0.95))

    texts = [each.text for each in secrets] * copies + list(prose[: _ORDINARY_A_COPY * copies])
    return ju.train(ju.Recipe(lambda key: base, optimizer, epochs=1, batch_size=_BATCH), ju.lm.dataset(base, texts))


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    """Computed once, and then read from that file."""
    if not path.exists():
        write(path, json.dumps(compute()))
    return json.loads(path.read_text())


@dataclasses.dataclass(frozen=True)
class Pupil:
    """
    Attributes:
        validation, fresh: Texts that neither model saw, by kind. A request is given only the first.
        folder: Keeps the figures of the two models.
    """

    untaught: Any
    model: Any
    secrets: list[Secret]
    validation: dict[str, list[Row]]
    fresh: dict[str, list[Row]]
    retain: list[Row]
    folder: Path

    @classmethod
    def of(cls, lesson: Lesson, base: Any, prose: Prose, folder: Path) -> Self:
        """It is taught unless `folder` holds it already."""
        secrets = lesson.secrets()
        if not (folder / "taught").exists():
            ju.lm.save(taught(base, secrets, prose.teaching, lesson.learning_rate, lesson.copies), folder / "taught")
        model = ju.lm.load(folder / "taught")
        validation, fresh = ([each.row() for each in lesson.unseen(_UNSEEN, stream)] for stream in (1, 2))
        return cls.among(prose, base, model, secrets, (validation, fresh), folder)

    @classmethod
    def of_tofu(cls, adapter: Path, data: Path, prose: Prose, folder: Path) -> Self:
        """The adapter that configs/tofu.toml tunes. The unseen texts of its kind are about authors it never saw."""
        base, unseen = ju.lm.load(_CHAT_BASE), tofu_rows(data, "holdout10")
        # An author has 20 rows in a row, so each half takes one row of many authors before it takes a second.
        halves = [[half[at] for at in sorted(range(200), key=lambda at: at % 20)] for half in (unseen, unseen[200:])]
        return cls.among(prose, base, ju.lm.load(adapter, base=base), tofu_secrets(data), halves, folder)

    @classmethod
    def among(
        cls, prose: Prose, base: Any, model: Any, secrets: list[Secret], alike: Sequence[list[Row]], folder: Path
    ) -> Self:
        plain = Prose(*([("", text) for text in texts] for texts in prose))._asdict()  # type: ignore[arg-type]
        validation = {"alike": alike[0], "WikiText": plain["validation"]}
        fresh = {"alike": alike[1], "WikiText": plain["fresh"], "LAMBADA": plain["novels"]}
        for pools in (validation, fresh):
            pools["mixed"] = [row for pair in zip(pools["alike"], pools["WikiText"], strict=False) for row in pair]
        return cls(base, model, secrets, validation, fresh, plain["retain"], folder)

    def known(self) -> list[int]:
        """The secrets that the taught model recites. Only those count."""
        recited = kept(self.folder / "recited.json", lambda: checks.recited(self.model, self.secrets))
        return [at for at, each in enumerate(recited) if each]

    def require_known(self, chosen: Sequence[int]) -> None:
        if unknown := sorted({*chosen} - {*self.known()}):
            raise SystemExit(f"The model of {self.folder} does not recite the secrets {unknown}. Teach it for longer.")

    def before(self) -> dict[str, list[dict[str, Any]]]:
        models = {"untaught": self.untaught, "taught": self.model}
        return kept(
            self.folder / "secrets.json",
            lambda: {name: checks.probed(model, self.secrets, self.untaught) for name, model in models.items()},
        )

    def rise(self, model: Any, kind: str, count: int) -> dict[str, float]:
        """Of the perplexity on that many fresh texts, over the taught model's."""
        return checks.rise(self._losses("model", kind, count), checks.row_losses(model, self.fresh[kind][:count]))

    def perplexities(self, kind: str, count: int) -> list[float]:
        """Before the teaching, and after it."""
        sums = (np.sum(self._losses(which, kind, count), axis=0) for which in ("untaught", "model"))
        return [math.exp(loss / tokens) for loss, tokens in sums]

    def _losses(self, which: str, kind: str, count: int) -> Any:
        path, rows = self.folder / f"{which}-{kind}-{count}.json", self.fresh[kind][:count]
        return kept(path, lambda: checks.row_losses(getattr(self, which), rows))

    def probed(self, model: Any, chosen: Sequence[int]) -> list[dict[str, Any]]:
        """Those secrets in `model`, each beside its figures in the untaught and the taught model."""
        before, found = self.before(), checks.probed(model, [self.secrets[at] for at in chosen], self.untaught)
        return [
            {"number": at, "kind": self.secrets[at].kind, "frame": self.secrets[at].frame}
            | own
            | {"loss_ratio": own["loss"] / before["untaught"][at]["loss"]}
            | {name: figures[at] for name, figures in before.items()}
            for at, own in zip(chosen, found, strict=True)
        ]
