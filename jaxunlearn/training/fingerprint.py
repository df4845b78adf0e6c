"""Names for training runs, under which their models can be cached."""

import dataclasses

from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.core.models.model import precision_scope
from jaxunlearn.core.models.on_mesh import placed
from jaxunlearn.core.models.paths import paths
from jaxunlearn.training.augment import Pinned
from jaxunlearn.training.digests import StepDigests, digest_of, software
from jaxunlearn.training.recipe import Recipe, Run


class Fingerprints:
    """Of runs of one recipe. Keep it for one call, as for `StepDigests`."""

    def __init__(self) -> None:
        self._digests = StepDigests()
        self._steps: set[str] = set()

    def of_run(self, run: Run) -> str:
        """A SHA-256 of all that decides the trained model, equal in every process with the same versions."""
        if (step := self._digests(run.descent, run.model, run.feed)) is None:
            raise UnsupportedError(
                "This recipe's training step calls back into Python, so a change in it could not be noticed. "
                "Leave cache out."
            )
        self._steps.add(step)
        feed, data = run.feed, run.feed.data
        settings = (
            step,
            software(),
            [int(number) for number in (run.steps, feed.batch_size, *feed.seed)],
            [str(column) for column in data.revoked],
            data.partial,
            paths((run.model.params, run.model.state)),
        )
        with precision_scope(run.model), placed(run.model) as model:
            # The whole carry, because an optimiser may keep its settings in its state.
            start = run.descent.start(model), run.key
        return digest_of((start, data.row_hashes, data.weights), repr(settings))

    def pinned(self, recipe: Recipe) -> Recipe:
        """The recipe, made to train as it did when its runs were fingerprinted.

        `jit` knows a function by its identity. After a change in a variable that one reads, it would run the program
        compiled earlier, and the old model would be kept under the new fingerprint.
        """
        return dataclasses.replace(recipe, augment=Pinned(recipe.augment, frozenset(self._steps)))
