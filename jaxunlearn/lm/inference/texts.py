"""Texts of any length, cut into windows that fit the model, and scored token by token."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.errors import InputError
from jaxunlearn.lm.inference.likelihood import TokenScores, token_scores
from jaxunlearn.lm.inference.routing import router_of
from jaxunlearn.lm.transformer.decoder import Transformer
from jaxunlearn.lm.transformer.tokens import packed, require_vocabulary

# A token's role. Padding has a role of its own, so any id may be a real token, the end-of-text one included.
PADDING, CONTEXT, TARGET = range(3)
BATCH_TOKENS = 1024
_LONGEST_WINDOW = 2048

_token_scores = jax.jit(token_scores, static_argnums=2)


def require_texts(model: Transformer, batch: Batch) -> None:
    if not isinstance(batch, Mapping) or set(batch) != {"tokens", "roles"}:
        raise InputError("These rows are not texts. Make them with ju.lm.dataset(model, texts).")
    require_vocabulary(model.config, batch["tokens"])


class Text(NamedTuple):
    """`mask` is true for the tokens that are scored, its targets. The last token is one, and the first is not."""

    tokens: np.ndarray
    mask: np.ndarray

    @classmethod
    def after(cls, tokens: np.ndarray, start: int) -> Self:
        """With every token from `start` on as a target."""
        return cls(tokens, np.arange(len(tokens)) >= start)

    @property
    def key(self) -> bytes:
        """Equal for equal texts, on any machine."""
        return (2 * self.tokens.astype("<i8") + self.mask).tobytes()

    @property
    def places(self) -> np.ndarray:
        return np.flatnonzero(self.mask)

    @property
    def start(self) -> int:
        return int(self.mask.argmax())

    @property
    def targets(self) -> int:
        return int(self.mask.sum())

    @property
    def longest(self) -> int:
        """The most targets in a row."""
        return max(stretch.targets for stretch in self.stretches())

    def cut(self, targets: int) -> "Text":
        """Without what follows that many targets."""
        end = self.places[:targets][-1] + 1
        return Text(self.tokens[:end], self.mask[:end])

    def stretches(self) -> list["Text"]:
        """Each unbroken run of targets, such as one reply, after all that precedes it."""
        return [Text.after(self.tokens[:end], start) for start, end in runs_of(self.mask)]


def runs_of(mask: np.ndarray) -> np.ndarray:
    """A row for each unbroken run of true values: its start and its end."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def unpacked(model: Transformer, batch: Batch) -> list[Text]:
    require_texts(model, batch)
    pairs = zip(batch["tokens"], batch["roles"], strict=True)
    return [Text(tokens, roles == TARGET).cut(len(tokens)) for tokens, roles in pairs]


class Window(NamedTuple):
    """A piece of text that fits the model.

    Attributes:
        owner: The position of its text.
        first: Which of that text's targets is its own first.
    """

    piece: Text
    owner: int
    first: int


def windows(texts: Sequence[Text], size: int, most_targets: int | None = None) -> list[Window]:
    """Each target is in one window. A text that does not fit has at least half a window of context before each."""
    found = []
    for owner, text in enumerate(texts):
        tokens, places, done = text.tokens, text.places, 0
        while done < len(places):
            at = places[done]
            begin = max(0, min(at - size // 2, len(tokens) - size))
            end = min(len(tokens), begin + size, at + (most_targets or size))
            piece = Text(tokens[begin:end], text.mask[begin:end] & (np.arange(begin, end) >= at)).cut(size)
            found.append(Window(piece, owner, done))
            done += piece.targets
    return found


def window_size(model: Transformer) -> int:
    return min(model.config.steady_context, _LONGEST_WINDOW)


def padded_length(pieces: Sequence[Text], size: int) -> int:
    """Pieces of one length need no padding. Otherwise a few lengths serve all, so that few programs compile."""
    lengths = {len(piece.tokens) for piece in pieces}
    longest = max(lengths)
    step = max(16, batches.bucket(longest) // 4)
    return longest if len(lengths) == 1 and len(pieces) > 1 else min(size, -(-longest // step) * step)


def rows_per_batch(length: int, batch_tokens: int) -> int:
    return 1 << (max(batch_tokens // length, 1).bit_length() - 1)


def scored(
    model: Transformer, texts: Sequence[Text], *, moments: bool = False, batch_tokens: int | None = None
) -> list[TokenScores]:
    """For each text, the scores of its targets in order, on the host."""
    if router_of(model) is not None:
        return scored_by_shards(model, texts, partial(scored, moments=moments, batch_tokens=batch_tokens))
    pieces, groups = windows(texts, size := window_size(model)), dict[int, list[Window]]()
    for window in pieces:
        groups.setdefault(padded_length([window.piece], size), []).append(window)
    if len({len(window.piece.tokens) for window in pieces}) == 1:
        groups = {padded_length([window.piece for window in pieces], size): pieces}
    found: list[dict[int, TokenScores]] = [{} for _ in texts]
    for length, group in groups.items():
        # Padding up to the default size lets programs be shared. Beyond it, a batch is only as large as the texts.
        needed = batches.bucket(len(group), rows_per_batch(length, BATCH_TOKENS))
        rows = min(rows_per_batch(length, batch_tokens or BATCH_TOKENS), needed)
        for span in batches.spans(len(group), rows):
            batch = batches.pad(packed([window.piece.tokens for window in group[span]], length), rows)
            scores = jax.device_get(_token_scores(model, batch, moments))
            for row, (piece, owner, first) in enumerate(group[span]):
                found[owner][first] = batches.take(batches.take(scores, row), piece.places - 1)
    return [batches.concatenate([own[first] for first in sorted(own)]) for own in found]


def shards_of(model: Any, text: Text) -> np.ndarray:
    """For each target, the shard that `generate` would ask. A reply's is chosen by what precedes that whole reply.

    In a text with no prompt, all that precedes a token is its prompt.
    """
    has_prompt = text.start > max(1, len(model.tokenizer.prefix))
    last_read = np.maximum.accumulate(np.arange(len(text.mask)) * ~text.mask)
    return model.router.after_each(text.tokens)[last_read[text.places] if has_prompt else text.places - 1]


def scored_by_shards(model: Any, texts: Sequence[Text], score: Callable[..., list[TokenScores]]) -> list[TokenScores]:
    """`score(network, texts)` is called for each shard of a routed ensemble, with the targets that it answers for."""
    chosen, shares = [shards_of(model, text) for text in texts], dict[int, dict[int, Text]]()
    for owner, (text, shards) in enumerate(zip(texts, chosen, strict=True)):
        for shard in np.unique(shards).tolist():
            mask = np.isin(np.arange(len(text.mask)), text.places[shards == shard])
            shares.setdefault(shard, {})[owner] = Text(text.tokens, mask).cut(len(mask))
    found: list[list[TokenScores]] = [[] for _ in texts]
    for shard, own in sorted(shares.items()):
        for owner, scores in zip(own, score(model.member(shard), list(own.values())), strict=True):
            found[owner].append(scores)
    orders = (np.argsort(np.argsort(shards, kind="stable")) for shards in chosen)
    return [batches.take(batches.concatenate(parts), order) for parts, order in zip(found, orders, strict=True)]
