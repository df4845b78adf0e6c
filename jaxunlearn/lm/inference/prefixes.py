"""Scoring short texts that begin alike, such as the answers to one question. What they share is read once.

In sorted order, each text adds to a row only the tokens that the one before it lacks. That lays their prefix tree out
depth first, so the tokens that may see a token are those from it to the end of its branch.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.lm.inference.likelihood import TokenScores, scores_after
from jaxunlearn.lm.inference.routing import router_of
from jaxunlearn.lm.inference.texts import BATCH_TOKENS, Text, rows_per_batch, scored, scored_by_shards, window_size
from jaxunlearn.lm.transformer.decoder import Transformer
from jaxunlearn.lm.transformer.tokens import cache_length

# A row has room for this many of the longest text. More would leave less of it empty, and make attention cost more.
_TEXTS_A_ROW = 3
_LONGEST_TEXT = 340


class _Tree(NamedTuple):
    """One row. For each token: its place in its texts, the column before it in them, and where its branch ends."""

    tokens: Any
    positions: Any
    parents: Any
    ends: Any


def scored_together(model: Transformer, texts: Sequence[Text]) -> list[TokenScores]:
    """What `scored` gives, to rounding error."""
    if router_of(model) is not None:
        return scored_by_shards(model, texts, scored_together)
    longest = max((len(text.tokens) for text in texts), default=0)
    if not 0 < longest <= min(_LONGEST_TEXT, window_size(model)):
        return scored(model, texts)
    length = cache_length(_TEXTS_A_ROW * longest)
    trees, size = list(_trees(texts, length)), rows_per_batch(length, BATCH_TOKENS)
    found: dict[int, TokenScores] = {}
    for span in batches.spans(len(trees), size):
        batch = jax.tree.map(lambda *parts: np.stack(parts), *(tree for tree, _ in trees[span]))
        scores = jax.device_get(_tree_scores(model, batches.pad(batch, size)))
        for row, (_, paths) in enumerate(trees[span]):
            own = batches.take(scores, row)
            found |= {at: batches.take(own, path[texts[at].places]) for at, path in paths.items()}
    return [found[at] for at in range(len(texts))]


def _trees(texts: Sequence[Text], length: int) -> Iterator[tuple[_Tree, dict[int, np.ndarray]]]:
    """Each row, and for each of its texts the columns of that text's tokens."""
    waiting = sorted(range(len(texts)), key=lambda at: texts[at].tokens.tolist(), reverse=True)
    while waiting:
        tree, paths, path, used = _Tree(*np.zeros((4, length), np.int32)), {}, np.zeros(0, int), 0
        while waiting:
            tokens = texts[waiting[-1]].tokens
            shared = int(np.cumprod(tree.tokens[path[: len(tokens)]] == tokens[: len(path)]).sum())
            if (end := used + len(tokens) - shared) > length:
                break
            path, used = np.concatenate([path[:shared], np.arange(used, end)]), end
            tree.tokens[path], tree.positions[path], tree.ends[path] = tokens, np.arange(len(tokens)), end
            tree.parents[path[1:]], paths[waiting.pop()] = path[:-1], path
        yield tree, paths


@jax.jit
def _tree_scores(model: Transformer, tree: _Tree) -> TokenScores:
    network = model.decoder()
    features = network.read(tree.tokens, positions=tree.positions, ends=tree.ends)[0]
    return scores_after(network, jnp.take_along_axis(features, tree.parents[..., None], 1), tree.tokens)
