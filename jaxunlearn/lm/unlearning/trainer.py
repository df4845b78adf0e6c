"""The weights and their optimiser: what goes into each update, and on which devices."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.core.method import Context
from jaxunlearn.core.models import frozen
from jaxunlearn.lm.inference.texts import Text, padded_length, rows_per_batch, window_size, windows
from jaxunlearn.lm.metrics.extraction import overlap
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.sharding import shardings
from jaxunlearn.lm.unlearning.settings import Settings
from jaxunlearn.lm.unlearning.step import MicroBatches, Objective, Shape
from jaxunlearn.training.loop import Carry, Descent, finished

log = logging.getLogger(__name__)

# The rate is a factor on each step, so that one compiled program serves them all.
_ADAM = optax.adam(1.0, b1=0.9, b2=0.98)
_SAMPLED_TEXTS, _SAMPLED_TOKENS = 32, 128
_SHORTEST_RETAIN_WINDOW = 128
# The fields in which optax's transformations keep a running mean of the gradients.
_MOMENTUM = frozenset(map(jax.tree_util.GetAttrKey, ("mu", "trace", "ema")))


class Trainer:
    def __init__(
        self, settings: Settings, model: LanguageModel, forget: Sequence[Text], retain: Sequence[Text], context: Context
    ) -> None:
        self._mesh, self._key = context.mesh, context.key
        self.original = model if self._mesh is None else jax.device_put(model, shardings(model, self._mesh))
        optimizer, rate = (_ADAM, settings.learning_rate) if settings.optimizer is None else (settings.optimizer, 1.0)
        self._descent, self._rates = Descent(Objective(settings.remat), optimizer), np.array([rate])
        self._teacher = self.original.params if settings.retain == "kl" else None
        self._windows = windows(forget, size := window_size(model))
        pieces = [window.piece for window in self._windows]
        self._shape = _shape(pieces, len(pieces), size, settings.batch_tokens)
        self._retained: Iterator[MicroBatches] | None = None
        if settings.retain is not None:
            size = min(size, max(self._shape.length, _SHORTEST_RETAIN_WINDOW))
            retain = retain or _sampled_texts(model, forget, settings.n, context.seed)
            pieces = [window.piece for window in windows(retain, size)]
            self._retained = _retain_batches(pieces, size, settings, np.random.default_rng(context.seed))
        self._carry = self._started(self.original)

    @property
    def model(self) -> LanguageModel:
        """Valid until the next update, which consumes its arrays."""
        return finished(self.original, self._carry)  # type: ignore[return-value]

    def snapshot(self) -> LanguageModel:
        return frozen.map_others(jnp.copy, self.model)

    def reset_optimizer(self) -> None:
        self._carry = self._carry._replace(optimizer_state=None)  # freed first, or both would be held
        self._carry = self._started(self.model)

    def reset_momentum(self) -> None:
        """It would go on pushing for some ten steps."""
        state = jax.tree.map_with_path(
            lambda path, leaf: leaf if _MOMENTUM.isdisjoint(path) else 0 * leaf, self._carry.optimizer_state
        )
        self._carry = self._carry._replace(optimizer_state=state)

    def step(self, weights: dict[int, np.ndarray]) -> None:
        """One update, with these weights on the tokens of the texts at these positions."""
        pushed = [
            (piece, own)
            for piece, owner, first in self._windows
            if owner in weights and (own := weights[owner][first : first + piece.targets]).any()
        ]
        forget = MicroBatches.of([piece for piece, _ in pushed], [own for _, own in pushed], self._shape)
        batch = forget, None if self._retained is None else next(self._retained), self._teacher
        self._carry = self._descent.run(
            self.original, self._carry, [], range(1), key=self._key, rates=self._rates, given=batch
        )

    def _started(self, model: LanguageModel) -> Carry:
        start = self._descent.start
        if self._mesh is None:
            return start(model)
        # Placed as it is made, since a whole copy of the optimiser's state may not fit on one device.
        return jax.jit(start, out_shardings=shardings(jax.eval_shape(start, model), self._mesh))(model)


def _shape(pieces: Sequence[Text], count: int, size: int, batch_tokens: int) -> Shape:
    length = padded_length(pieces, size)
    rows = min(count, rows_per_batch(length, batch_tokens))
    return Shape(-(-count // rows), rows, length)


def _retain_batches(
    pieces: Sequence[Text], size: int, settings: Settings, rng: np.random.Generator
) -> Iterator[MicroBatches]:
    count = int(np.clip(round(settings.retain_tokens / padded_length(pieces, size)), 1, len(pieces)))
    shape, order = _shape(pieces, count, size, settings.batch_tokens), list[Any]()
    sign = 1 if settings.retain == "kl" else -1  # the KL is to fall, and the log-likelihood to rise
    while True:
        order += rng.permutation(len(pieces)).tolist() if len(order) < count else []
        chosen, order = [pieces[at] for at in order[:count]], order[count:]
        weight = sign * settings.retain_weight / sum(piece.targets for piece in chosen)
        yield MicroBatches.of(chosen, [np.full(piece.targets, weight) for piece in chosen], shape)


def _sampled_texts(model: LanguageModel, forget: Sequence[Text], n: int, seed: int) -> list[Text]:
    """Samples from the start of a text, which stand in for the training text that a user seldom has."""
    log.info("Writing %d retain texts with the model", _SAMPLED_TEXTS)
    starts = np.full((_SAMPLED_TEXTS, 1), (*model.tokenizer.prefix, model.tokenizer.eos_id or 0)[0])
    length = min(_SAMPLED_TOKENS, model.config.context) - 1
    samples = model.generate(starts, max_new_tokens=length, temperature=1.0, seed=seed, plain=True)
    # A model may write the very texts that it has memorised, and holding it to those would undo the pushing.
    kept = [
        Text.after(tokens, 1)
        for tokens in np.hstack([starts, samples])
        if not any(overlap(tokens, text.tokens, min(n, len(text.tokens))) for text in forget)
    ]
    if not kept:
        raise UnsupportedError("All that the model writes repeats the forget texts. Add retain texts to the data.")
    return kept
