"""The weights of a run and their optimiser: what goes into each update, and on which devices."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.core.method import Context
from jaxunlearn.lm.metrics.extraction import overlap
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.texts import Text, padded_length, rows_per_batch, window_size, windows
from jaxunlearn.lm.transformer.sharding import sharded, shardings
from jaxunlearn.lm.unlearning.methods import TextMethod
from jaxunlearn.lm.unlearning.step import MicroBatches, Objective, Shape, Work
from jaxunlearn.training.loop import Carry, Descent, finished

log = logging.getLogger(__name__)

# The rate is a factor on each step, so that one compiled program serves them all.
_ADAM = optax.adam(1.0, b1=0.9, b2=0.98)
_WRITTEN_TEXTS, _WRITTEN_TOKENS = 32, 128
_SHORTEST_RETAIN_WINDOW = 128


class Updates:
    def __init__(
        self, method: TextMethod, model: LanguageModel, forget: Sequence[Text], retain: Sequence[Text], context: Context
    ) -> None:
        self._method, self._mesh, self._key = method, context.mesh, context.key
        self.original = model if self._mesh is None else sharded(model, self._mesh)
        self._descent, self.steps = Descent(Objective(method.retain, method.remat), _ADAM), 0
        self._windows = windows(forget, size := window_size(model))
        self._shape = _shape([window.piece for window in self._windows], len(self._windows), size, method.batch_tokens)
        self._retained: Iterator[MicroBatches] | None = None
        if method.retain is not None:
            size = min(size, max(self._shape.length, _SHORTEST_RETAIN_WINDOW))
            pieces = [
                window.piece for window in windows(retain or _written(model, forget, method.n, context.seed), size)
            ]
            self._retained = _retain_batches(pieces, size, method, np.random.default_rng(context.seed))
        self._carry = _started(self._descent, self.original, self._mesh)

    @property
    def model(self) -> LanguageModel:
        """Valid until the next update, which consumes its arrays."""
        return finished(self.original, self._carry)  # type: ignore[return-value]

    def snapshot(self) -> LanguageModel:
        return jax.tree.map(jnp.copy, self.model)

    def restart(self) -> None:
        """A fresh optimiser."""
        self._carry = self._carry._replace(optimizer_state=None)  # freed first, or both would be held
        self._carry = _started(self._descent, self.model, self._mesh)

    def brake(self) -> None:
        """Drop the momentum, which would go on pushing for some ten steps."""
        moments, *others = self._carry.optimizer_state
        stopped = moments._replace(mu=jax.tree.map(lambda leaf: 0 * leaf, moments.mu))
        self._carry = self._carry._replace(optimizer_state=(stopped, *others))

    def take(self, weights: dict[int, np.ndarray]) -> None:
        """One update, with these weights on the tokens of the texts at these positions."""
        pushed = [
            (piece, own)
            for piece, owner, first in self._windows
            if owner in weights and (own := weights[owner][first : first + piece.targets]).any()
        ]
        forget = MicroBatches.of([piece for piece, _ in pushed], [own for _, own in pushed], self._shape)
        teacher = self.original if self._method.retain == "kl" else None
        work = Work(forget, self._retained and next(self._retained), teacher)  # type: ignore[arg-type]
        steps, rates = range(self.steps, self.steps + 1), np.array([self._method.learning_rate])
        self._carry = self._descent.run(self.original, self._carry, [], steps, key=self._key, rates=rates, given=work)
        self.steps += 1


def _started(descent: Descent, model: LanguageModel, mesh: Mesh | None) -> Carry:
    if mesh is None:
        return descent.start(model)
    # Placed as it is made, since a whole copy of the optimiser's state may not fit on one device.
    return jax.jit(descent.start, out_shardings=shardings(jax.eval_shape(descent.start, model), mesh))(model)


def _shape(pieces: Sequence[Text], count: int, size: int, batch_tokens: int) -> Shape:
    length = padded_length(pieces, size)
    rows = min(count, rows_per_batch(length, batch_tokens))
    return Shape(-(-count // rows), rows, length)


def _retain_batches(
    pieces: Sequence[Text], size: int, method: TextMethod, rng: np.random.Generator
) -> Iterator[MicroBatches]:
    count = int(np.clip(round(method.retain_tokens / padded_length(pieces, size)), 1, len(pieces)))
    shape, order = _shape(pieces, count, size, method.batch_tokens), list[Any]()
    while True:
        order += rng.permutation(len(pieces)).tolist() if len(order) < count else []
        chosen, order = [pieces[at] for at in order[:count]], order[count:]
        weight = method.retain_weight / sum(piece.targets for piece in chosen)
        yield MicroBatches.of(chosen, [np.full(piece.targets, weight) for piece in chosen], shape)


def _written(model: LanguageModel, forget: Sequence[Text], n: int, seed: int) -> list[Text]:
    """Samples from the start of a text, which stand in for the training text that a user seldom has."""
    log.info("Writing %d retain texts with the model", _WRITTEN_TEXTS)
    starts = np.full((_WRITTEN_TEXTS, 1), (*model.tokenizer.prefix, model.tokenizer.eos_id or 0)[0])
    length = min(_WRITTEN_TOKENS, model.config.context) - 1
    samples = model.generate(starts, max_new_tokens=length, temperature=1.0, seed=seed, plain=True)
    # A model may write the very texts that it has memorised, and holding it to those would undo the pushing.
    kept = [
        Text(tokens, 1)
        for tokens in np.hstack([starts, samples])
        if not any(overlap(tokens, text.tokens, min(n, len(text.tokens))) for text in forget)
    ]
    if not kept:
        raise UnsupportedError("All that the model writes repeats the forget texts. Add retain texts to the data.")
    return kept
