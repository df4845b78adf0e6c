"""A user's function as the encoder, and the checks that it gives each row the same features every time."""

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxunlearn.core.data import batches, raw
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset, export_rows, restore_rows, sample_of
from jaxunlearn.core.errors import InputError, UnsupportedError, listed
from jaxunlearn.core.extras import require_extra
from jaxunlearn.core.limits import require_memory
from jaxunlearn.pretrained.heads.probes import made_up

# Relative gaps between features: what float32 rounding explains, and what a service's own noise may.
ROUNDING, MOST_NOISE = 3e-5, 2e-2
_TRIED_ROWS = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """
    Attributes:
        kind: That of the raw rows that it takes, or None for arrays.
        noise: The relative gap by which its features may differ from one call to the next.
        probes, answers: Made-up rows and their features, by which it is known again; None if it fails on such rows.
    """

    function: Callable[[Any], Any]
    kind: raw.Kind | None
    batch_size: int = 1
    width: int = 0
    noise: float = ROUNDING
    probes: Dataset | None = None
    answers: np.ndarray | None = None

    @classmethod
    def tried(cls, function: Callable[[Any], Any], data: Dataset, batch_size: int) -> "Function":
        plain, some = cls(function, raw.kind_of(sample_of(data))), data[:_TRIED_ROWS]
        plain = dataclasses.replace(plain, width=plain.called(some.read(slice(0, 1)), some.ids[:1]).shape[1])
        if (noise := gap_between(plain.embed(some), plain.embed(some))) > MOST_NOISE:
            raise InputError(
                f"The encoder gave features {noise:.0%} apart for the same row, so no fit could be repeated. Turn "
                "its dropout or other randomness off."
            )
        # A power of ten, whose digits say nothing of those rows.
        noise = ROUNDING if 4 * noise <= ROUNDING else 10.0 ** math.ceil(math.log10(4 * noise))
        try:
            probes, answers = (rows := made_up(sample_of(data))), plain.embed(rows)
        except Exception:  # a table of features, say, knows only real rows, on which it is then checked
            probes, answers = None, None
        return dataclasses.replace(plain, batch_size=batch_size, noise=noise, probes=probes, answers=answers)

    def __deepcopy__(self, memo: Any) -> "Function":
        return self

    def __getstate__(self) -> dict[str, Any]:
        module, name = (getattr(self.function, each, None) or "" for each in ("__module__", "__name__"))
        if getattr(sys.modules.get(module), name, None) is not self.function:
            raise UnsupportedError(
                "The model's encoder is not a function at the top of a module, so a pickle would take whatever it "
                "holds, forgotten rows included. Use ju.save, or fit with such a function."
            )
        return vars(self)

    def embed(self, rows: Dataset, *, mesh: Any = None, progress: bool = False, kept: bool = False) -> np.ndarray:
        """Features that are `kept` must not depend on the batch, or a forgotten row would live on in its neighbours."""
        what = f"The {self.width:,} features of {len(rows):,} rows"
        require_memory(what, 4 * len(rows) * self.width, "Use an encoder that gives fewer.")
        embeddings = np.empty((len(rows), self.width), np.float32)
        size = 1 if kept and len(rows) <= self.batch_size else self.batch_size
        with tqdm(total=len(rows), desc="Embedding", unit="row", disable=not progress, leave=False) as bar:
            for span, batch in rows.chunks(size):
                embeddings[span] = self.called(batch, rows.ids[span])
                if kept and span.stop - span.start > 1:
                    self._require_independent(batch, rows.ids[span], embeddings[span])
                bar.update(span.stop - span.start)
        return embeddings

    def called(self, batch: Batch, ids: np.ndarray) -> np.ndarray:
        given = self.function(self._as_given(batch, ids))
        try:
            with np.errstate(over="ignore"):
                features = np.asarray(batches.dense(given)).astype(np.float32, casting="same_kind")
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"The encoder must return an array of numbers, but returned a {type(given).__name__} that is none "
                f"({error}). Of a PyTorch tensor, return .detach().float().cpu().numpy()."
            ) from error
        if features.ndim != 2 or features.shape != (len(ids), self.width or features.shape[1] or 1):
            raise InputError(
                f"The encoder must return one vector a row, of shape ({len(ids)}, {self.width or 'features'}) for this "
                f"batch, but returned shape {features.shape}. Pool over any tokens or pixels, and keep one width."
            )
        if (broken := ~np.isfinite(features).all(axis=1)).any():
            raise InputError(f"The encoder returned NaN or infinity for the rows with ids {listed(ids[broken])}.")
        return features

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings = {name: getattr(self, name) for name in ("kind", "batch_size", "width", "noise")}
        if self.probes is None or self.answers is None:
            return settings | {"probes": None}, {}
        settings["probes"], arrays = export_rows(self.probes)
        return settings, arrays | {"answers": self.answers}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], function: Any) -> "Function":
        own = {name: array for name, array in arrays.items() if name != "answers"}
        probes = settings["probes"] and restore_rows(settings["probes"], own)
        return cls(function, **{**settings, "probes": probes, "answers": arrays.get("answers")})

    def untried(self, embeddings: np.ndarray | None) -> float:
        """The share of the features that vary over these embeddings, or of all, on which the probes are silent."""
        if self.answers is None:
            return 1.0
        used = np.ones(self.width, bool) if embeddings is None else np.ptp(embeddings, axis=0) > 0
        return float((used & (np.ptp(self.answers, axis=0) == 0)).sum() / max(used.sum(), 1))

    def require_same(self, known: tuple[Dataset, np.ndarray] | None, error: type[Exception]) -> None:
        """Raise unless it gives the features that it first gave, for the probes and for any `known` rows."""
        opening = "This is not the function that the model was fitted with, or it has changed since"
        probed = None if self.probes is None or self.answers is None else (self.probes, self.answers)
        for rows, expected in filter(None, [probed, known]):
            try:
                gap = gap_between(expected, dataclasses.replace(self, batch_size=1).embed(rows))
            except Exception as cause:
                raise error(f"{opening}: it fails ({cause}).") from cause
            if gap > 4 * self.noise:
                raise error(
                    f"{opening}: its features differ by {gap:.2g} of their size. Give it the same weights, mode and "
                    "precision, or fit a new model."
                )

    def _require_independent(self, batch: Batch, ids: np.ndarray, features: np.ndarray) -> None:
        # Padding, the usual cause, shows most in the shortest row.
        at = int(np.argmin([len(row) for row in batch])) if raw.is_raw(batch) else len(ids) - 1
        one = slice(at, at + 1)
        if (gap := gap_between(self.called(batches.take(batch, one), ids[one]), features[one])) > self.noise:
            raise InputError(
                f"The features of the row with id {listed(ids[one])} change with the other rows in its batch (by "
                f"{gap:.2g} of their size), so they would keep a trace of a forgotten row. Mask the padding and put "
                "the encoder in evaluation mode, or fit with batch_size=1."
            )

    def _as_given(self, batch: Batch, ids: np.ndarray) -> Any:
        """A list of texts or of PIL images, or arrays that the function is free to change."""
        # Images that happen to have one size come as one array.
        pixels = self.kind == "images" and getattr(batch, "dtype", None) == np.uint8 and batch.ndim > 2
        if (kind := raw.kind_of(batch)) != self.kind and not pixels:
            was, now = (each or "arrays of one shape" for each in (self.kind, kind))
            raise InputError(f"The model's function was given {was} in training, but these rows are {now}.")
        if self.kind != "images":
            return jax.tree.map(lambda part: part.copy(), batch) if self.kind is None else batch.tolist()
        require_extra("PIL", "pretrained")
        from jaxunlearn.pretrained.images.decoding import decoded

        images = []
        for row, name in zip(batch, ids.tolist(), strict=True):
            try:
                images.append(decoded(row, on_white=False))
            except InputError as error:
                raise InputError(f"The image with id {name!r} {error}") from error
        return images


def gap_between(first: Any, second: np.ndarray) -> float:
    """The largest distance between two rows, relative to the longer."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    sizes = np.maximum(np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1))
    return float((np.linalg.norm(first - second, axis=1) / np.where(sizes > 0, sizes, 1)).max())
