"""One request on the papers' fixed schedule: epochs over shuffled batches of the forget texts, with no search."""

import logging

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import SolverError
from jaxunlearn.core.history import drift_of
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.lm.inference.texts import scored
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.budget import Allowance, recording
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.plan import Planner
from jaxunlearn.lm.unlearning.request import Texts
from jaxunlearn.lm.unlearning.settings import Settings
from jaxunlearn.lm.unlearning.spans.watch import reading_shape
from jaxunlearn.lm.unlearning.trainer import Pushed, Trainer
from jaxunlearn.training.judge import judge
from jaxunlearn.training.loop import progress_bar

log = logging.getLogger(__name__)

_UNMEASURED = "A fixed number of epochs does not measure whether the texts are forgotten. Leave out epochs for that."
_DIVERGED = "The loss or the weights are not finite. Lower the learning rate, or check the model's weights."


def scheduled(settings: Settings, planner: Planner, model: LanguageModel, change: Change, context: Context) -> Outcome:
    """The status is never "ok". With validation texts, a perplexity over its budget makes it "utility_lost"."""
    assert settings.epochs is not None
    texts, retain, validation = Texts.of(model, change, context)
    trainer = Trainer(settings, model, texts, retain, context, planner)
    spans, rng = list(batches.spans(len(texts), settings.batch_size)), np.random.default_rng([context.seed, 1])
    steps, warmup = settings.epochs * len(spans), settings.warmup_epochs * len(spans)
    with progress_bar(steps, "Unlearning", context.progress) as bar:
        for step in range(steps):
            if not step % len(spans):
                log.log(logging.DEBUG if context.progress else logging.INFO, "Epoch %d", step // len(spans) + 1)
                order = rng.permutation(len(texts)).tolist()
            batch = [texts[at] for at in order[spans[step % len(spans)]]]
            pushed = [Pushed(text, np.ones(text.targets, bool)) for text in batch]
            if settings.focus:
                scores = scored(trainer.model, batch, batch_tokens=settings.batch_tokens)
                pushed = [
                    Pushed(text, own.correct, own.log_likelihood) for text, own in zip(batch, scores, strict=True)
                ]
            scale = min((step + 1) / (warmup + 1), (steps - step) / max(steps - warmup, 1))
            trainer.push(pushed, scale=scale if settings.optimizer is None else 1.0)
            if not np.isfinite(trainer.values).all():
                raise SolverError(_DIVERGED)
            bar.update()
    if not all(map(_is_finite, jax.tree.leaves(trainer.model.params))):
        raise SolverError(_DIVERGED)
    source = "given" if len(change.retain) else "written by the original model"
    diagnostics = {"steps": steps, "retain_texts": settings.retain and source, **trainer.diagnostics}
    original = Outputs(trainer.original, reading_shape(settings, model, texts)[0])
    reading = Allowance(original, validation, settings.max_perplexity_increase, drift_of(model)).read(trainer.model)
    verdict = judge([], reading.checks, [_UNMEASURED])
    diagnostics |= (reading.figures if validation else {}) | verdict.note
    return Outcome(recording(trainer.model, reading), status=verdict.status, diagnostics=diagnostics)


@jax.jit
def _is_finite(leaf: jax.Array) -> jax.Array:
    """One program for all the weights would hold a kernel for each."""
    return jnp.isfinite(leaf).all()
