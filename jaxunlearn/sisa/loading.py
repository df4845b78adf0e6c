"""Giving a stored ensemble its code back, from the arguments of `ju.load`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError, StorageError
from jaxunlearn.core.history import History
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.leaves import restore_leaves
from jaxunlearn.core.models.model import Model, Source
from jaxunlearn.sisa.combine import stack_of
from jaxunlearn.sisa.loops import Loop, called
from jaxunlearn.sisa.made_up import made_up
from jaxunlearn.sisa.stages import Members
from jaxunlearn.training.digests import fixed_digest
from jaxunlearn.training.recipe import Recipe

# Enough for a batch of any usual size, and few enough to be trained on quickly.
_MOST_ROWS = 1024


def restored(
    settings: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    history: History,
    source: Source,
    like: Members | Loop | Model | None,
) -> tuple[Members | Loop, Model]:
    """How the shards' models are made, and their stack. `like` is one such model, or how another ensemble's are."""

    def with_stack(members: Members | Loop) -> tuple[Members | Loop, Model]:
        if settings.get("fixed", "") != fixed_digest(members.template):
            raise StorageError(
                f"The ensemble in {source.folder} was fitted with another pretrained base, preprocessing or list of "
                "classes than this recipe builds. Pass the recipe of the fit, with the checkpoint as it was then."
            )
        stack = stack_of([members.template] * settings["shards"])
        own = restore_leaves(settings, arrays, frozen.hollow(stack), source.folder)
        return members, frozen.filled(own, frozen.parts(stack))

    code, form = source.recipe, settings["made_with"].get("form")
    if isinstance(like, Members):
        code, like = code or like.recipe, None
    elif isinstance(like, Loop):
        code, like = code or like.trainer, like.template
    if form is None:
        if not isinstance(code, Recipe):
            raise StorageError(f"{source.folder} holds a SISA ensemble, which needs its code. Pass recipe= its Recipe.")
        return with_stack(Members.of(code, settings["seed"]))
    if isinstance(code, Recipe) or (code is None and like is None):
        raise StorageError(f"{source.folder} holds a SISA ensemble that a trainer fitted. Pass recipe= that function.")
    if like is not None:
        return with_stack(Loop.of(code, like, form))
    # The folder has no rows, and only a call shows what a trainer builds.
    count = min(_MOST_ROWS, history.trained_on.rows // len(settings["active"]) if history.trained_on else _MOST_ROWS)
    try:
        return with_stack(Loop.of(code, called(code, made_up(form, count), 0, "made-up rows"), form))
    except (InputError, StorageError) as error:
        raise StorageError(
            f"On made-up rows, the trainer did not give the model of the ensemble in {source.folder}. If it is the "
            f"trainer of the fit, also pass like= a Model built as it builds one, with any weights. {error}"
        ) from error
