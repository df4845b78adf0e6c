"""Training a shard with the user's own loop: one call of `trainer(rows, seed)`, with no stages and no checkpoints."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import jax
import numpy as np
from tqdm import tqdm

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, SolverError, SourceError, UnsupportedError
from jaxunlearn.core.history import History
from jaxunlearn.core.models.losses import row_losses
from jaxunlearn.core.models.model import Model, precision_scope
from jaxunlearn.core.models.scoring import numeric_targets
from jaxunlearn.sisa.layout import Placed, Stage, name_of
from jaxunlearn.sisa.made_up import Form, form_of, made_up
from jaxunlearn.sisa.stages import to_host
from jaxunlearn.training.digests import program_digest
from jaxunlearn.training.placement import retyped, untyped
from jaxunlearn.training.probe import float_leaves

Function: TypeAlias = Callable[[Dataset, int], Model]


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """How the shards' models are made, if not by a recipe.

    Attributes:
        trainer: None if the ensemble was loaded without it.
        template: A member with weights of zero. Its function and loss serve every shard, and outlive every request.
        form: That of the rows.
        program: What the template computed when it was made.
    """

    trainer: Function | None
    template: Model
    form: Form
    program: Any

    # Not all that a function does can be seen.
    borrows: ClassVar[bool] = True

    @classmethod
    def of(cls, trainer: Function | None, member: Model, form: Form) -> Self:
        blank = _mapped(np.zeros_like, member.replace(history=History()))
        return cls(trainer, blank, form, _program(blank, form))

    @classmethod
    def begun(cls, trainer: Function, placed: Placed, shard: int) -> tuple[Self, Model]:
        """With that shard's model, which is the first sight of what the trainer makes."""
        first = _trained(trainer, placed, shard)
        with precision_scope(first):
            numeric_targets(first, placed.data)
        return cls.of(trainer, first, form_of(placed.data, first)), first

    def member(self, placed: Placed, shard: int) -> Model:
        """That shard's model, trained afresh."""
        if shard not in placed.active:
            return self.template
        if self.trainer is None:
            raise UnsupportedError(
                "The ensemble was loaded without its trainer, so it can only predict. Pass recipe= the trainer to "
                "ju.load as well."
            )
        trained = _trained(self.trainer, placed, shard)
        if difference := self.other_leaves(trained):
            raise InputError(
                f"The trainer's model for shard {shard} differs from the ensemble's: {difference}. Every call must "
                "give the same tree, shapes and dtypes, so take no size, such as that of a table, from the rows."
            )
        self.require_same_program(trained)
        return jax.tree.unflatten(jax.tree.structure(self.template), jax.tree.leaves(trained))

    def members(self, placed: Placed, shards: Sequence[int], *, progress: bool) -> dict[int, Model]:
        with tqdm(shards, "Training shards", unit="shard", disable=not progress, leave=False) as bar:
            return {shard: self.member(placed, shard) for shard in bar}

    def other_leaves(self, model: Model) -> str | None:
        """The first way in which its arrays are unlike the template's."""
        ours, theirs = (
            {jax.tree_util.keystr(path)[1:]: f"{leaf.dtype} of shape {leaf.shape}" for path, leaf in named}
            for named in map(jax.tree.leaves_with_path, (self.template, model))
        )
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                return f"{name} is {theirs.get(name, 'absent')}, not {ours.get(name, 'absent')}"
        return None if list(ours) == list(theirs) else "its arrays are in another order"

    def require_same_program(self, model: Model) -> None:
        if _program(model, self.form) != self.program:
            raise InputError(
                "The trainer's model has another forward pass or loss than the ensemble's. One function serves all "
                "shards and outlives every request, so it cannot close over what comes from the rows or the seed, "
                "such as a mean. Keep such values in the model's state, and load with the code of the fit."
            )


def given(placed: Placed, shard: int) -> tuple[Dataset, int]:
    """The trainer's arguments. A row's place in the order follows from its id, and the seed from no row at all."""
    return placed.rows(Stage(shard, 1)), int(name_of("trainer", placed.layout.seed, shard), 16) % 2**31


def called(trainer: Function, rows: Dataset, seed: int, what: str) -> Model:
    """The trainer's model, in arrays of our own. `what` names the rows in an error."""
    try:
        model = jax.block_until_ready(trainer(rows, seed))
    except SourceError:
        raise
    except Exception as error:
        raise InputError(
            f"The trainer failed on {what} ({len(rows):,} rows, seed {seed}) with {type(error).__name__}: {error}. "
            "Nothing was changed. It must take (data, seed), and cope with that many rows."
        ) from error
    if type(model) is not Model:
        raise InputError(
            f"The trainer returned {type(model).__name__}, but a shard's model must be a plain ju.Model. Make one "
            "with ju.Model.from_nnx, from_linen, from_equinox or from_fn."
        )
    # Copies, since the trainer's next call may write to its arrays, or donate them.
    return _mapped(np.array, model)


def _mapped(function: Callable[[Any], Any], model: Model) -> Model:
    """On the host, and through the bits of any keys."""
    return jax.tree.map(lambda leaf: retyped(function(untyped(leaf)), leaf), to_host(model))


def _trained(trainer: Function, placed: Placed, shard: int) -> Model:
    rows, seed = given(placed, shard)
    model = called(trainer, rows, seed, f"shard {shard}")
    if model.history.trained_on == placed.data.fingerprint != rows.fingerprint:
        raise InputError(
            f"The trainer's model for shard {shard} was trained on all {len(placed.data):,} rows, or starts from one "
            "that was, so no request could remove them. Train fresh weights on the Dataset that the trainer is given."
        )
    if not all(np.isfinite(leaf).all() for leaf in float_leaves(model.params)):
        raise SolverError(f"Training diverged: the trainer's weights for shard {shard} are not finite. Lower the rate.")
    return model.replace(history=History())


def _program(model: Model, form: Form) -> Any:
    """Equal for models that compute the same, although each call of a trainer may make new functions."""
    rows, (leaves, structure) = made_up(form, 2), jax.tree.flatten((model.params, model.state))

    def scores(leaves: list[Any], x: Any, y: Any) -> list[Any]:
        params, state = jax.tree.unflatten(structure, leaves)
        outputs = model.forward(params, state, x, None, False)[0]
        return jax.tree.leaves((outputs, row_losses(model.loss, outputs, y)))

    with precision_scope(model), jax.set_mesh(None):
        digest = program_digest(scores, leaves, batches.dense(rows.read()), model.targets(rows))
    # What calls back into Python is opaque, so it has to be the very same function.
    return digest or (model.forward, model.loss)
