"""The weights and their optimiser: what goes into each update, and on which devices."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from jaxunlearn.core.data import batches
from jaxunlearn.core.method import Context
from jaxunlearn.core.models import frozen
from jaxunlearn.lm.inference.texts import Text, window_size, windows
from jaxunlearn.lm.lora.adding import has_adapter
from jaxunlearn.lm.lora.stacking import can_stack, stacked, unstacked
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.sharding import shardings
from jaxunlearn.lm.unlearning.losses import CROSS_ENTROPY, LIKELIHOOD, Kl, Loss, OfActivations, OfLogits, Reversible
from jaxunlearn.lm.unlearning.micro_batches import MicroBatches, Shape, Weighted, micro_batch, pieces_of
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.plan import Plan, Planner, Visit
from jaxunlearn.lm.unlearning.retain import Retained
from jaxunlearn.lm.unlearning.settings import Settings
from jaxunlearn.lm.unlearning.step import Objective, Update, restricted
from jaxunlearn.objectives.tokens import jensen_shannon
from jaxunlearn.training.loop import Carry, Descent, finished

_RETAIN_LOSSES: dict[str, Loss] = {
    "kl": Kl(),
    "js": OfLogits(Partial(jensen_shannon), ("original",)),
    "loss": CROSS_ENTROPY,
    "activations": OfActivations(),
}
# The rate is a factor on each step, so that one compiled program serves them all.
_ADAM = optax.adam(1.0, b1=0.9, b2=0.98)
# The fields in which optax's transformations keep a running mean of the gradients.
_MOMENTUM = frozenset(map(jax.tree_util.GetAttrKey, ("mu", "trace", "ema")))
_SAMPLED_UPDATES = 16


class Pushed(NamedTuple):
    """A text, which of its targets an update pushes, and their current log-likelihoods if the caller has them."""

    text: Text
    mask: np.ndarray
    likelihoods: np.ndarray | None = None


class Trainer:
    """Takes a method's updates. Which texts to push, and when to stop, is for its caller to say.

    Attributes:
        values: Of the forget term and of any retain term, before the last update and before their factors.
        can_pull: Whether an update can also make forget tokens likelier, for which it must reach the logits.
    """

    def __init__(
        self,
        settings: Settings,
        model: LanguageModel,
        forget: Sequence[Text],
        retain: Sequence[Text],
        context: Context,
        planner: Planner = lambda *_: Plan(),
    ) -> None:
        self._mesh, self._key, self._forget, self._size = context.mesh, context.key, forget, window_size(model)
        self.original = model if self._mesh is None else jax.device_put(model, shardings(model, self._mesh))
        self._plan = plan = planner(self.original, forget, context.seed)
        self._retained = settings.retain and Retained(settings, self.original, forget, retain, context.seed)
        self.can_pull = settings.epochs is None and plan.depth is None
        loss = Reversible(plan.loss) if self.can_pull and plan.loss is not LIKELIHOOD else plan.loss
        self._losses = (loss, _RETAIN_LOSSES[settings.retain]) if settings.retain else (loss,)
        self._retain_weight, self._rate = settings.retain_weight, _learning_rate(settings, plan, model)
        self._pull = settings.retain_weight
        self._batch_size = min(len(forget), settings.batch_size if settings.epochs else len(forget))
        updates, longest = self._sampled_updates()
        batch_tokens, remat = micro_batch(settings, self.original, longest)
        self._shape = Shape.of(updates, longest, model.config, batch_tokens)
        self._reference, self._sizes = Outputs(self.original, self._shape, plan.depth), np.zeros(1, int)
        self._steps = 0
        optimizer = settings.optimizer or (_ADAM if settings.epochs is None else _adamw(settings.weight_decay))
        if plan.trainable is not None:
            optimizer = restricted(optimizer, plan.trainable)
        # Our optimisers treat every number alike. Another may go by each matrix's name, shape or norm.
        alike = settings.optimizer is None and plan.trainable is None and plan.depth is None
        self._stacks = alike and self._mesh is None and can_stack(model)
        self._start = stacked(self.original) if self._stacks else self.original
        lean = has_adapter(model) and jax.default_backend() == "cpu"
        self._descent = Descent(Objective(remat, plan.depth, plan.trainable), optimizer, plan.trainable, lean)
        self._carry = self._started(self._start)

    @property
    def model(self) -> LanguageModel:
        """Valid until the next update, which consumes its arrays."""
        params = unstacked(self._carry.params) if self._stacks else self._carry.params
        carry = self._carry._replace(params=params, state=self._carry.state[0])
        return finished(self.original, carry)  # type: ignore[return-value]

    @property
    def values(self) -> np.ndarray:
        return np.array(self._carry.state[1])

    @property
    def diagnostics(self) -> dict[str, Any]:
        found = {"learning_rate": self._rate, **self._plan.diagnostics}
        return found if self._plan.reweigh is None else found | {"retain_weight": self._retain_weight}

    def snapshot(self) -> LanguageModel:
        return frozen.map_others(jnp.copy, self.model)

    def reset_optimizer(self) -> None:
        self._carry = self._carry._replace(optimizer_state=None)  # freed first, or both would be held
        self._carry = self._started(stacked(self.model) if self._stacks else self.model)

    def reset_momentum(self) -> None:
        """It would go on pushing for some ten steps."""
        state = jax.tree.map_with_path(
            lambda path, leaf: leaf if _MOMENTUM.isdisjoint(path) else 0 * leaf, self._carry.optimizer_state
        )
        self._carry = self._carry._replace(optimizer_state=state)

    def push(
        self, texts: Sequence[Pushed], pulled: Sequence[Weighted] = (), *, scale: float = 1.0, hold: float = 1.0
    ) -> None:
        """One update of the method.

        Args:
            pulled: Targets to make likelier. Their weights are shares of the retain weight, which suits the method.
            scale, hold: Factors on the learning rate and on the retain term.
        """
        current, pushed = Outputs(self.model, self._shape), [each for each in texts if each.mask.any()]
        for text, _, likelihoods in pushed:
            if likelihoods is not None:
                current.remember(text, likelihoods)
        visit = Visit([each.text for each in pushed], [each.mask for each in pushed], current, self._reference)
        weighted = self._plan.weigh(visit) if pushed else []
        weighted += [each._replace(weights=-self._pull * each.weights) for each in pulled]
        self.step(weighted, paired=len(texts), scale=scale, hold=hold)

    def step(self, pushed: Sequence[Weighted], *, paired: int = 0, scale: float = 1.0, hold: float = 1.0) -> None:
        """One update with these weights in the forget term, and retain texts for `paired` forget texts."""
        terms = [pushed, self._held(self._retained.take(paired))] if self._retained else [pushed]
        terms = [pieces_of(term, min(self._size, self._shape.length + 1)) for term in terms]
        originals = [
            self._originals(term) if loss.compares else None for loss, term in zip(self._losses, terms, strict=True)
        ]
        given = MicroBatches.of(terms, originals, self._shape)
        if (given.sizes > self._sizes).any():
            self._sizes = np.maximum(self._sizes, _room(given.sizes.tolist()))
        factors = np.array([1, hold * self._retain_weight][: len(terms)], np.float32)
        update = Update(given.padded(self._sizes), self._losses, factors, self._start.params)
        rates = np.array([scale * (self._rate or 1.0)])
        self._carry = self._descent.run(
            self._with_values(self._start), self._carry, [], range(1), key=self._key, rates=rates, given=update
        )
        if self._plan.reweigh is not None:
            epochs = self._steps // -(-len(self._forget) // self._batch_size)
            self._retain_weight = self._plan.reweigh(self._retain_weight, float(self.values[1]), epochs)
        self._steps += 1

    def _originals(self, pieces: Sequence[Weighted]) -> np.ndarray:
        return self._reference.features([piece.text for piece in pieces])

    def _held(self, texts: Sequence[Text]) -> list[Weighted]:
        """Like the forget term, it is a mean over texts for activations, and over tokens otherwise."""
        total, by_text = sum(text.targets for text in texts), self._plan.depth is not None
        return [Weighted(t, np.full(t.targets, 1 / (len(texts) * t.targets if by_text else total))) for t in texts]

    def _sampled_updates(self) -> tuple[list[list[Text]], Text]:
        """The pieces in some updates like those to come, and the longest piece that any can hold."""

        def pieces(*groups: Sequence[Text]) -> list[Text]:
            return [window.piece for texts in groups for window in windows(texts, self._size)]

        def longest(texts: Sequence[Text]) -> list[Text]:
            return sorted(pieces(texts), key=lambda piece: len(piece.tokens))[-1:]

        groups = [[text, *longest(self._plan.companions(text))] for text in self._forget]
        rng, size, updates = np.random.default_rng(0), self._batch_size, []
        for _ in range(1 if size == len(groups) else _SAMPLED_UPDATES):
            retain = self._retained.like(size, rng) if self._retained else []
            updates.append(pieces(*(groups[at] for at in rng.permutation(len(groups))[:size]), retain))
        return updates, longest([*chain(*groups), *(self._retained.texts if self._retained else [])])[0]

    def _with_values(self, model: LanguageModel) -> LanguageModel:
        return model.replace(state=(model.state, np.zeros(len(self._losses), np.float32)))

    def _started(self, model: LanguageModel) -> Carry:
        start, model = self._descent.start, self._with_values(model)
        if self._mesh is None:
            return start(model)
        # Placed as it is made, since a whole copy of the optimiser's state may not fit on one device.
        return jax.jit(start, out_shardings=shardings(jax.eval_shape(start, model), self._mesh))(model)


def _room(sizes: list[int]) -> np.ndarray:
    """For updates somewhat larger than this one, which would otherwise compile again."""
    if len(sizes) == 2 and sizes[0] == 1:  # with no retain term, one micro-batch spares the sum of gradients
        return np.array([1, batches.bucket(sizes[1], 4)])
    return np.array([batches.bucket(size + size // 4 + 1, 16) for size in sizes])


def _learning_rate(settings: Settings, plan: Plan, model: LanguageModel) -> float | None:
    if settings.optimizer is not None or settings.learning_rate is not None:
        return settings.learning_rate
    # A step of the same size in an adapter's factors changes the weights far less.
    whole, adapter = plan.rates or ((5e-5, 5e-4) if settings.epochs is None else (1e-5, 1e-4))
    return adapter if has_adapter(model) else whole


@lru_cache
def _adamw(weight_decay: float) -> optax.GradientTransformation:
    """As transformers' Trainer has it, with no decay on norms and biases."""
    adamw = optax.adamw(1.0, weight_decay=weight_decay, mask=lambda own: jax.tree.map(lambda leaf: leaf.ndim > 1, own))
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)
