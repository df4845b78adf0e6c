"""An update's texts as arrays of one shape: several to a row, with a list of the tokens that each term weighs."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.lm.inference.packing import Tree, first_fit, trees
from jaxunlearn.lm.inference.texts import BATCH_TOKENS, Text, windows
from jaxunlearn.lm.lora.adding import has_adapter
from jaxunlearn.lm.lora.memory import adapter_batch
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.config import Config
from jaxunlearn.lm.transformer.trimmed import PADDING_ID
from jaxunlearn.lm.unlearning.settings import Settings

# Longer rows pack better, and spend more on attention.
_LENGTHS = (64, 128, 192, 256, 384, 512)
# Each micro-batch reads all the weights, which takes about as long as this many tokens do.
_OVERHEAD_TOKENS = 64
_MOST_LOGITS = 2**26
# Texts that begin with this many of the same tokens have those read once.
_LEAST_SHARED = 3


class Weighted(NamedTuple):
    """A text in a term of the loss.

    Attributes:
        weights: For each of its targets. One of zero costs no logits.
        labels: The tokens whose likelihood is taken at those places, if not the text's own.
    """

    text: Text
    weights: np.ndarray
    labels: np.ndarray | None = None


def pieces_of(texts: Sequence[Weighted], size: int) -> list[Weighted]:
    """In windows of that size, without the targets of no weight."""
    pieces = []
    for piece, owner, first in windows([each.text for each in texts], size):
        own, whole = slice(first, first + piece.targets), texts[owner]
        if (kept := whole.weights[own] != 0).any():
            labels = piece.tokens[piece.places] if whole.labels is None else whole.labels[own]
            mask = np.isin(np.arange(len(piece.tokens)), piece.places[kept])
            pieces.append(Weighted(Text(piece.tokens, mask).cut(size), whole.weights[own][kept], labels[kept]))
    return pieces


def micro_batch(settings: Settings, model: LanguageModel, longest: Text) -> tuple[int, bool]:
    """`batch_tokens` and `remat`, where the settings leave them open."""
    tokens, remat = adapter_batch(model.config, len(longest.tokens)) if has_adapter(model) else (BATCH_TOKENS, False)
    return settings.batch_tokens or tokens, remat if settings.remat is None else settings.remat


class Shape(NamedTuple):
    """A micro-batch is `rows` of `length` tokens, and its logits are computed for `chunk` tokens at a time."""

    rows: int
    length: int
    chunk: int

    @classmethod
    def of(cls, updates: Sequence[Sequence[Text]], longest: Text, config: Config, batch_tokens: int) -> Self:
        """The one that takes the least work for updates like these, and holds the longest piece."""
        least, costs = -(-(len(longest.tokens) - 1) // 8) * 8, {}
        overhead = _OVERHEAD_TOKENS if jax.default_backend() == "cpu" else batch_tokens
        for length in (least, *(each for each in _LENGTHS if least < each <= batch_tokens)):
            filled = np.array([max(_homes(update, length))[0] + 1 for update in updates])
            for rows in range(1, min(max(batch_tokens // length, 1), filled.max()) + 1):
                work = rows * length * (1 + length / (4 * config.width))  # the second term is attention
                costs[rows, length] = (-(-filled // rows)).sum() * (work + overhead)
        rows, length = min(costs, key=costs.__getitem__)
        return cls(rows, length, max(min(rows * length // 4, _MOST_LOGITS // config.vocabulary), 1))


class Tokens(NamedTuple):
    """What `Decoder.read` takes, as [micro-batches, rows, length]. The first `count` micro-batches hold it all."""

    ids: Any
    positions: Any
    ends: Any
    count: Any


def packed(pieces: Sequence[Text], shape: Shape) -> tuple[Tokens, list[tuple[int, np.ndarray]]]:
    """With each piece's micro-batch, and the places in it whose outputs predict that piece's targets."""
    texts = [piece.tokens[:-1] for piece in pieces]
    # Trees are larger than texts, so now and then they fill more rows.
    options = (_Rows.of(texts, shape.length, least) for least in (shape.length + 1, _LEAST_SHARED))
    layout = min(options, key=lambda each: -(-each.filled // shape.rows))
    count, found = -(-layout.filled // shape.rows), dict[int, tuple[int, np.ndarray]]()
    parts = np.zeros((3, count * shape.rows, shape.length), np.int32)
    parts[0], parts[2] = PADDING_ID, np.arange(1, shape.length + 1)
    for (tree, paths), (row, column) in zip(layout.trees, layout.homes, strict=True):
        parts[:, row, column : column + len(tree.tokens)] = tree.tokens, tree.positions, column + tree.ends
        batch, start = row // shape.rows, row % shape.rows * shape.length + column
        found |= {at: (batch, start + path[pieces[at].places - 1]) for at, path in paths.items()}
    ids, positions, ends = parts.reshape(3, count, shape.rows, shape.length)
    return Tokens(ids, positions, ends, np.int32(count)), [found[at] for at in range(len(pieces))]


class _Rows(NamedTuple):
    """`homes` has the row and the column of each tree."""

    trees: list[tuple[Tree, dict[int, np.ndarray]]]
    homes: list[tuple[int, int]]

    @classmethod
    def of(cls, texts: Sequence[np.ndarray], length: int, least: int) -> Self:
        found = sorted(trees(texts, length, least), key=lambda each: min(each[1]))
        return cls(found, first_fit([len(tree.tokens) for tree, _ in found], length))

    @property
    def filled(self) -> int:
        return max(self.homes, default=[-1])[0] + 1


class Targets(NamedTuple):
    """One term's tokens, as [chunks, chunk].

    Attributes:
        originals: The original model's features there, if the term needs them.
        edges: Micro-batch i has the chunks from `edges[i]` up to `edges[i + 1]`.
    """

    places: Any
    labels: Any
    weights: Any
    originals: Any
    edges: Any


class MicroBatches(NamedTuple):
    tokens: Tokens
    terms: tuple[Targets, ...]

    @classmethod
    def of(
        cls, terms: Sequence[Sequence[Weighted]], originals: Sequence[np.ndarray | None], shape: Shape
    ) -> "MicroBatches":
        """`terms` come from `pieces_of`. Each of `originals` has the features at its term's targets, end to end."""
        tokens, homes = packed([piece.text for term in terms for piece in term], shape)
        found = []
        for term, original in zip(terms, originals, strict=True):
            own, homes = homes[: len(term)], homes[len(term) :]
            batch = np.repeat(np.array([at for at, _ in own], int), [len(places) for _, places in own])
            counts = np.bincount(batch, minlength=tokens.count)
            edges = np.cumsum([0, *-(-counts // shape.chunk)], dtype=np.int32)
            slots = np.empty(len(batch), int)
            gaps = np.repeat(edges[:-1] * shape.chunk - (counts.cumsum() - counts), counts)
            slots[np.argsort(batch, kind="stable")] = np.arange(len(batch)) + gaps
            columns = (
                _joined([places for _, places in own], np.int32),
                _joined([piece.labels for piece in term], np.int32),
                _joined([piece.weights for piece in term], np.float32),
            )
            places, labels, weights, original = (
                None if column is None else _chunks(column, slots, edges[-1], shape.chunk)
                for column in (*columns, original)
            )
            found.append(Targets(places, labels, weights, original, edges))
        return cls(tokens, tuple(found))

    @property
    def sizes(self) -> np.ndarray:
        """The number of micro-batches, and of each term's chunks."""
        return np.array([self.tokens.count, *(len(term.places) for term in self.terms)])

    def padded(self, sizes: np.ndarray) -> "MicroBatches":
        """The loops skip what is added, so updates of any size share a program."""
        terms = [
            Targets._make([*batches.pad(term[:-1], size), batches.pad(term.edges, sizes[0] + 1)])
            for term, size in zip(self.terms, sizes[1:], strict=True)
        ]
        return MicroBatches(Tokens._make([*batches.pad(self.tokens[:-1], sizes[0]), self.tokens.count]), tuple(terms))


def _joined(parts: Sequence[Any], dtype: Any) -> np.ndarray:
    return np.concatenate([[], *parts]).astype(dtype)


def _chunks(values: np.ndarray, slots: np.ndarray, count: int, size: int) -> np.ndarray:
    spread = np.zeros((count * size, *values.shape[1:]), values.dtype)
    spread[slots] = values
    return spread.reshape(count, size, *values.shape[1:])


def _homes(pieces: Sequence[Text], length: int) -> list[tuple[int, int]]:
    """Nothing is predicted from a piece's last token, so that takes no room."""
    return first_fit([len(piece.tokens) - 1 for piece in pieces], length)
