"""Scoring short texts that begin alike, such as the answers to one question. What they share is read once."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.lm.inference.likelihood import TokenScores, scores_after
from jaxunlearn.lm.inference.packing import Tree, trees
from jaxunlearn.lm.inference.routing import router_of
from jaxunlearn.lm.inference.texts import BATCH_TOKENS, Text, rows_per_batch, scored, scored_by_shards, window_size
from jaxunlearn.lm.transformer.decoder import Transformer
from jaxunlearn.lm.transformer.tokens import cache_length

# A row has room for this many of the longest text. More would leave less of it empty, and make attention cost more.
_TEXTS_A_ROW = 3
_LONGEST_TEXT = 340


def scored_together(model: Transformer, texts: Sequence[Text]) -> list[TokenScores]:
    """What `scored` gives, to rounding error."""
    if router_of(model) is not None:
        return scored_by_shards(model, texts, scored_together)
    longest = max((len(text.tokens) for text in texts), default=0)
    if not 0 < longest <= min(_LONGEST_TEXT, window_size(model)):
        return scored(model, texts)
    length = cache_length(_TEXTS_A_ROW * longest)
    rows, size = list(trees([text.tokens for text in texts], length)), rows_per_batch(length, BATCH_TOKENS)
    found: dict[int, TokenScores] = {}
    for span in batches.spans(len(rows), size):
        batch = jax.tree.map(lambda *parts: np.stack(parts), *(batches.pad(tree, length) for tree, _ in rows[span]))
        scores = jax.device_get(_tree_scores(model, batches.pad(batch, size)))
        for row, (_, paths) in enumerate(rows[span]):
            own = batches.take(scores, row)
            found |= {at: batches.take(own, path[texts[at].places]) for at, path in paths.items()}
    return [found[at] for at in range(len(texts))]


@jax.jit
def _tree_scores(model: Transformer, tree: Tree) -> TokenScores:
    network = model.decoder()
    features = network.read(tree.tokens, positions=tree.positions, ends=tree.ends)[0]
    return scores_after(network, jnp.take_along_axis(features, tree.parents[..., None], 1), tree.tokens)
