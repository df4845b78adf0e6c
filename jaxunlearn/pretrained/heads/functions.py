"""A user's function as the encoder. Its code cannot be saved, so it is known again by its answers to made-up rows."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset, export_rows, restore_rows, sample_of
from jaxunlearn.core.data.raw import is_raw
from jaxunlearn.core.errors import InputError, StorageError, listed
from jaxunlearn.core.extras import require_extra
from jaxunlearn.core.limits import require_memory

# Relative gaps between features: what float32 rounding explains, and what a service's own noise may.
ROUNDING, MOST_NOISE = 3e-5, 2e-2
_TEXTS = (
    "I would like to know why my card was declined when I tried to pay for it on Monday.",
    "The film is not as good as the book, but we had a great time and will see it again!",
    "Order 1234567890: 2 items, $45.60, sent to 7 Main Street",
    "Zoë überweist 20 €. Привет, 世界",
    " ".join(["A long text shows where a function stops reading."] * 100) + " This is its end.",
)


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """
    Attributes:
        noise: The relative gap by which its features may differ from one call to the next.
        probes, answers: Made-up rows and their features; None if it has no telling answer to such rows.
    """

    function: Callable[[Any], Any]
    batch_size: int
    width: int
    noise: float = ROUNDING
    probes: Dataset | None = None
    answers: np.ndarray | None = None

    @classmethod
    def tried(cls, function: Callable[[Any], Any], data: Dataset, batch_size: int) -> "Function":
        """Refuse one whose features for a row depend on the others, for a forgotten row would live on in them."""
        batch = data[np.linspace(0, len(data) - 1, min(batch_size, len(data)), dtype=int)]
        together = _called(function, batch.read(), batch.ids, None)
        plain = cls(function, 1, together.shape[1])
        # Padding, the usual cause, shows most in the shortest text.
        lengths = [len(row) for row in batch.read()] if is_raw(batch.read()) else [0]
        chosen = np.unique([0, np.argmin(lengths), len(batch) - 1])
        alone = plain.embed(batch[chosen])
        if (noise := gap_between(alone, plain.embed(batch[chosen]))) > MOST_NOISE:
            raise InputError(
                f"The encoder gave features {noise:.0%} apart for the same row, so no fit could be repeated. Turn "
                "its dropout or other randomness off."
            )
        noise = max(ROUNDING, 4 * noise)
        if (gap := gap_between(alone, together[chosen])) > noise:
            raise InputError(
                f"A row's features change with the other rows in its batch (by {gap:.2g} of their size), so they "
                "would keep a trace of a forgotten row. Mask the padding and put the encoder in evaluation mode, or "
                "pass batch_size=1."
            )
        return dataclasses.replace(plain, batch_size=batch_size, noise=noise).probed(_made_up(sample_of(data)))

    def embed(self, rows: Dataset, *, mesh: Any = None, progress: bool = False) -> np.ndarray:
        what = f"The {self.width:,} features of {len(rows):,} rows"
        require_memory(what, 4 * len(rows) * self.width, "Use an encoder that gives fewer.")
        embeddings = np.empty((len(rows), self.width), np.float32)
        with tqdm(total=len(rows), desc="Embedding", unit="row", disable=not progress) as bar:
            for span, batch in rows.chunks(self.batch_size) if len(rows) else ():
                embeddings[span] = _called(self.function, batch, rows.ids[span], self.width)
                bar.update(span.stop - span.start)
        return embeddings

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings: dict[str, Any] = {"batch_size": self.batch_size, "width": self.width, "noise": self.noise}
        if self.probes is None or self.answers is None:
            return settings | {"probes": None}, {}
        settings["probes"], arrays = export_rows(self.probes)
        return settings, arrays | {"answers": self.answers}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], function: Any) -> "Function":
        own = {name: array for name, array in arrays.items() if name != "answers"}
        probes = settings["probes"] and restore_rows(settings["probes"], own)
        return cls(
            function, settings["batch_size"], settings["width"], settings["noise"], probes, arrays.get("answers")
        )

    def require_same(self, rows: Dataset, expected: np.ndarray) -> None:
        """Raise unless the function gives those features for these rows."""
        try:
            gap = gap_between(expected, self.embed(rows))
        except Exception as error:
            raise StorageError(
                f"This is not the function that the model was fitted with: it fails ({error})."
            ) from error
        if gap > 4 * self.noise:
            raise StorageError(
                f"This is not the function that the model was fitted with: its features differ by {gap:.2g} of their "
                "size. Pass that one, with the same weights and precision, or fit a new model."
            )

    def probed(self, probes: Dataset | None) -> "Function":
        try:
            answers = None if probes is None else self.embed(probes)
        except Exception:  # a table of features, say, knows only real rows; `ju.load` then asks for some
            return self
        if answers is None or (answers == answers[0]).all():
            return self
        return dataclasses.replace(self, probes=probes, answers=answers)


def _called(function: Callable[[Any], Any], batch: Batch, ids: np.ndarray, width: int | None) -> np.ndarray:
    given = function(_as_given(batch, ids))
    try:
        with np.errstate(over="ignore"):
            features = np.asarray(batches.dense(given)).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The encoder must return an array of numbers, but returned a {type(given).__name__} that is none "
            f"({error}). Of a PyTorch tensor, return .detach().float().cpu().numpy()."
        ) from error
    if features.ndim != 2 or len(features) != len(ids) or features.shape[1] != (width or features.shape[1] or 1):
        raise InputError(
            f"The encoder must return one vector a row, of shape ({len(ids)}, {width or 'features'}) for this batch, "
            f"but returned shape {features.shape}. Pool over any tokens or pixels, and keep one width."
        )
    if (broken := ~np.isfinite(features).all(axis=1)).any():
        raise InputError(f"The encoder returned NaN or infinity for the rows with ids {listed(ids[broken])}.")
    return features


def _as_given(batch: Batch, ids: np.ndarray) -> Any:
    """A list of texts or of PIL images, or arrays that the function is free to change."""
    if not is_raw(batch):
        return jax.tree.map(lambda part: part.copy(), batch)
    if isinstance(batch[0], str):
        return batch.tolist()
    require_extra("PIL", "pretrained")
    from jaxunlearn.pretrained.images.decoding import decoded

    images = []
    for row, name in zip(batch, ids.tolist(), strict=True):
        try:
            images.append(decoded(row, on_white=False))
        except InputError as error:
            raise InputError(f"The image with id {name!r} {error}") from error
    return images


def _made_up(sample: Batch) -> Dataset | None:
    """Rows of that form, which owe nothing to the data."""
    random = np.random.default_rng(0)
    if is_raw(sample):
        images = [random.integers(256, size=(side, 48, 3), dtype=np.uint8) for side in (32, 40, 64)]
        return Dataset(list(_TEXTS) if isinstance(sample[0], str) else images)

    def like(part: Any) -> Any:
        most = 256 if part.dtype == np.uint8 else 4
        values = random.integers(most, size=(4, *part.shape[1:])).astype(part.dtype)
        return type(part)(values) if batches.is_sparse(part) else values

    return Dataset(jax.tree.map(like, sample))


def gap_between(first: np.ndarray, second: np.ndarray) -> float:
    """The largest distance between two rows, relative to the longer."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    sizes = np.maximum(np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1))
    return float((np.linalg.norm(first - second, axis=1) / np.where(sizes > 0, sizes, 1)).max())
