"""Fitting a head, and fitting it again for a request."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from jax.sharding import Mesh

from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_choice, require_count
from jaxunlearn.core.history import is_edited
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.curvature.convex.labels import Classes
from jaxunlearn.pretrained.encoder import Encoder
from jaxunlearn.pretrained.heads import rows as embedded
from jaxunlearn.pretrained.heads.functions import Function
from jaxunlearn.pretrained.heads.head import Fitted
from jaxunlearn.pretrained.heads.model import HEADS, HeadModel, head_model

_BATCH_SIZE = 64


def fit(
    encoder: Encoder | Callable[[Any], Any],
    data: Dataset,
    *,
    head: str = "ridge",
    l2: float | None = None,
    features: int | None = None,
    bandwidth: float | None = None,
    sharpness: float | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> HeadModel:
    """A classifier on a frozen encoder, from which `ju.unlearn` removes rows exactly.

    The guarantee does not cover what the encoder learnt in pretraining. The defaults are fixed numbers, and the one
    scale that comes from the rows is chosen again at each request.

    Args:
        encoder: From `load`, or a function from a batch of rows to an array (rows, features). It gets a list of
            texts, a list of PIL images, or arrays if that is what the data holds.
        data: Raw rows with one label each, numbers or text.
        head: "ridge", in closed form on random features; or "logistic", on the embeddings themselves.
        l2: The penalty, for embeddings at unit spread. For "ridge" it is by default 0.25, or 0.07 from 32 classes
            on; for "logistic", 0.05.
        features: For "ridge", the number of random features; by default 4,096.
        bandwidth: For "ridge", the Gaussian kernel's length, in units of the embeddings' spread; by default 1.4.
        sharpness: For "ridge", the factor from its scores to logits; by default 2 + 3.3 ln(classes).
        seed: For "ridge", that of the random features; by default 0.
        batch_size: For a function, the rows in each call; by default 64.
        mesh: For an encoder from `load`, the devices to embed on.
        progress: Show a progress bar on standard error.
    """
    require_choice("head", head, HEADS)
    given = {"l2": l2, "features": features, "bandwidth": bandwidth, "sharpness": sharpness, "seed": seed}
    given = {name: np.asarray(value).item() if np.isscalar(value) else value for name, value in given.items()}
    settings = {name: value for name, value in given.items() if value is not None}
    if foreign := settings.keys() - {field.name for field in dataclasses.fields(HEADS[head])}:
        raise InputError(f"The {head} head has no {listed(sorted(foreign))}. Leave that out.")
    chosen = HEADS[head](**settings)
    require_dataset("data", data)
    if data.partial or not len(data):
        raise InputError("fit needs all the training rows, but the data is empty or marked partial.")
    classes = Classes.of(data)
    own = _checked_encoder(encoder, data, batch_size, mesh)
    chosen.require_size(len(data), own.width, len(classes.labels))
    rows = embedded.embedded(data, _embeddings(own, data, mesh, progress))
    rows.view.table.prepare()
    return head_model(own, chosen, classes, chosen.fit(rows, classes.labels), rows).trained_on(data)


@dataclasses.dataclass(frozen=True)
class Refit:
    """Give the head that `fit` would give on the rows after the request. Only new and corrected inputs are embedded.

    It serves rows, subjects, classes, corrections and additions, and needs only the rows that the request names.
    """

    needs: ClassVar[frozenset[str]] = frozenset()
    serves_additions: ClassVar[bool] = True

    def check(self, model: Model, change: Change) -> None:
        if not isinstance(model, HeadModel):
            raise UnsupportedError(f"Refit serves only heads from pretrained.fit. Use {model.alternatives(change)}.")
        if change.before.partial and (model.cache is None or change.columns):
            cause = "Revoking features changes every row" if change.columns else "A mapped model has no embeddings"
            raise UnsupportedError(f"{cause}, so Refit needs all the training rows, but the data is partial.")

    def apply(self, model: HeadModel, change: Change, context: Context) -> Outcome:
        head, classes = model.head, Classes(model.labels, model.counts).after(change)
        head.require_size(sum(classes.counts or ()), model.encoder.width, len(classes.labels))
        cached = model.cache is not None and embedded.stand_for(model.cache.rows, change.before)

        def embed(data: Dataset) -> np.ndarray:
            if isinstance(model.encoder, Function):
                model.encoder.require_same(_known_rows(model, change) if cached else None, InputError)
            return _embeddings(model.encoder, data, context.mesh, context.progress)

        if model.cache is None or not cached:
            classes, count = Classes.of(change.after), len(change.after)
            rows = embedded.embedded(change.after, embed(change.after))
            fitted = head.fit(rows, classes.labels)
        else:
            following, count = embedded.following(model.cache.rows, change, embed)
            rows, old = following.after, Fitted(model.params, model.state, model.labels, model.cache.solver)
            fitted = head.fit(rows, classes.labels) if is_edited(model) else head.update(old, following, classes.labels)
        assert fitted.guarantee is not None
        return Outcome(
            head_model(model.encoder, head, classes, fitted, rows),
            guarantee=fitted.guarantee,
            status="ok",
            diagnostics={"embedded": count},
            retrained=True,
        )


def _embeddings(encoder: Encoder | Function, data: Dataset, mesh: Mesh | None, progress: bool) -> np.ndarray:
    if isinstance(encoder, Function):
        return encoder.embed(data, progress=progress, kept=True)
    return encoder.embed(data, mesh=mesh, progress=progress)


def _known_rows(model: HeadModel, change: Change) -> tuple[Dataset, np.ndarray] | None:
    """Real rows to check a function on, if made-up ones leave any of its features untried."""
    assert model.cache is not None
    assert isinstance(model.encoder, Function)
    if not model.encoder.untried(None) or not len(change.before):
        return None
    return embedded.known(
        model.cache.rows, change.retain if len(change.retain) and not change.columns else change.before
    )


def _checked_encoder(encoder: Any, data: Dataset, batch_size: int | None, mesh: Mesh | None) -> Encoder | Function:
    if isinstance(encoder, Encoder):
        if batch_size is not None:
            raise InputError("batch_size is for a function. An encoder from load sizes its own batches.")
        return encoder
    if not callable(encoder):
        raise InputError(
            f"encoder must come from ju.pretrained.load(name), or be a function from a batch to features, not be a "
            f"{type(encoder).__name__}."
        )
    if mesh is not None:
        raise InputError("mesh is for an encoder from load. A function places its own work.")
    require_count("batch_size", batch_size := _BATCH_SIZE if batch_size is None else batch_size)
    return Function.tried(encoder, data, int(batch_size))
