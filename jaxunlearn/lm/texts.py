"""Texts as rows of a Dataset, and their scores token by token. One row is one text, however long."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.lm.likelihood import TokenScores, token_scores
from jaxunlearn.lm.transformer.tokens import require_vocabulary

if TYPE_CHECKING:
    from jaxunlearn.lm.model import LanguageModel

# A token's role. Padding has a role of its own, so any id may be a real token, the end-of-text one included.
PADDING, CONTEXT, TARGET = range(3)
BATCH_TOKENS = 1024
_LONGEST_WINDOW = 2048
_MOST_CELLS = 2**28


def dataset(
    model: "LanguageModel", texts: Any, *, prompts: Any = None, ids: Any = None, subjects: Any = None
) -> Dataset:
    """Tokenise texts for this model. The result is partial: it need not hold the model's other training text.

    Every token of a text is scored, apart from a first one that nothing precedes.

    Args:
        texts: Strings; or token ids, as an array or as lists of any lengths.
        prompts: What comes before each text, in the same form. It is read, but neither scored nor unlearned. A prompt
            and its text are tokenised as one string, with nothing put between them.
        ids, subjects: As in `ju.Dataset`.
    """
    require_language_model(model)
    bodies = _checked(model, "texts", texts)
    are_strings = isinstance(bodies[0], str)
    empty_prompt: Any = "" if are_strings else []
    leads = [empty_prompt] * len(bodies) if prompts is None else _checked(model, "prompts", prompts)
    if len(leads) != len(bodies):
        raise InputError(f"There are {len(bodies):,} texts but {len(leads):,} prompts. Pass one for each, or none.")
    if isinstance(leads[0], str) != are_strings:
        raise InputError("A prompt is tokenised with its text, so pass both as strings, or both as token ids.")
    pairs = zip(leads, bodies, strict=True)
    rows = [model.tokenizer._joined(lead, body) if are_strings else (lead + body, len(lead)) for lead, body in pairs]
    width = max(len(own) for own, _ in rows)
    if width * len(bodies) > _MOST_CELLS:
        raise InputError(
            f"{len(bodies):,} texts of up to {width:,} tokens are over the limit of {_MOST_CELLS:,} in all, as each "
            "takes the room of the longest. Split the long ones, or pass fewer at once."
        )
    tokens, roles = np.zeros((len(bodies), width), np.int32), np.zeros((len(bodies), width), np.int8)
    for row, ((own, start), body) in enumerate(zip(rows, bodies, strict=True)):
        tokens[row, : len(own)], roles[row, : len(own)] = own, CONTEXT
        roles[row, max(start, 1) : len(own)] = TARGET if body else CONTEXT
    data = Dataset({"tokens": tokens, "roles": roles}, ids=ids, subjects=subjects, partial=True)
    if len(empty := data.ids[~(roles == TARGET).any(axis=1)]):
        raise InputError(f"The texts with ids {listed(empty)} are empty, or one token with no prompt. Leave them out.")
    return data


def _checked(model: "LanguageModel", name: str, texts: Any) -> list[Any]:
    if isinstance(texts, str | bytes | Mapping) or not hasattr(texts, "__len__") or not len(texts):
        raise InputError(f"{name} must be a list of one or more strings or token lists. For one text, pass [text].")
    if all(isinstance(text, str) for text in texts):
        return list(texts)
    rows = [np.asarray(row) for row in texts]
    if odd := [at for at, row in enumerate(rows) if row.ndim != 1 or (row.size and row.dtype.kind not in "iu")]:
        raise InputError(f"{name} must be all strings or all lists of token ids, unlike positions {listed(odd)}.")
    require_vocabulary(model.config, np.concatenate(rows))
    return [row.tolist() for row in rows]


def require_language_model(model: Any) -> None:
    from jaxunlearn.lm.model import LanguageModel

    if not isinstance(model, LanguageModel):
        raise InputError(f"model must come from ju.lm.load, not be a {type(model).__name__}. Of a Result, pass .model.")


def require_texts(model: "LanguageModel", batch: Batch) -> None:
    if not isinstance(batch, Mapping) or set(batch) != {"tokens", "roles"}:
        raise InputError("These rows are not texts. Make them with ju.lm.dataset(model, texts).")
    require_vocabulary(model.config, batch["tokens"])


class Text(NamedTuple):
    """Its tokens from `start` on are the ones that are scored."""

    tokens: np.ndarray
    start: int

    @property
    def targets(self) -> int:
        return len(self.tokens) - self.start


def texts_of(model: "LanguageModel", data: Dataset) -> list[Text]:
    require_language_model(model)
    require_dataset("data", data)
    return _texts(model, data.read())


def _texts(model: "LanguageModel", batch: Batch) -> list[Text]:
    require_texts(model, batch)
    pairs = zip(batch["tokens"], batch["roles"], strict=True)
    return [Text(tokens[roles != PADDING], int(np.argmax(roles == TARGET))) for tokens, roles in pairs]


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
    for owner, (tokens, start) in enumerate(texts):
        at = start
        while at < len(tokens):
            begin = max(0, min(at - size // 2, len(tokens) - size))
            end = min(len(tokens), begin + size, at + (most_targets or size))
            found.append(Window(Text(tokens[begin:end], at - begin), owner, at - start))
            at = end
    return found


def window_size(model: "LanguageModel") -> int:
    return min(model.config.context, _LONGEST_WINDOW)


def padded_length(pieces: Sequence[Text], size: int) -> int:
    """Pieces of one length need no padding. Otherwise a few lengths serve all, so that few programs compile."""
    lengths = {len(piece.tokens) for piece in pieces}
    longest = max(lengths)
    step = max(16, batches.bucket(longest) // 4)
    return longest if len(lengths) == 1 and len(pieces) > 1 else min(size, -(-longest // step) * step)


def rows_per_batch(length: int, batch_tokens: int) -> int:
    return 1 << (max(batch_tokens // length, 1).bit_length() - 1)


def packed(pieces: Sequence[Text], rows: int, length: int) -> np.ndarray:
    tokens = np.zeros((rows, length), np.int32)
    for row, piece in zip(tokens, pieces, strict=False):
        row[: len(piece.tokens)] = piece.tokens
    return tokens


def scored(
    model: "LanguageModel", texts: Sequence[Text], *, moments: bool = False, batch_tokens: int = BATCH_TOKENS
) -> list[TokenScores]:
    """For each text, the scores of its targets in order, on the host."""
    size, parts = window_size(model), list[list[TokenScores]]([] for _ in texts)
    pieces, found = windows(texts, size), {}
    for numbers, length in _by_length([window.piece for window in pieces], size):
        # Padding up to the default size lets programs be shared. Beyond it, a batch is only as large as the texts.
        needed = batches.bucket(len(numbers), rows_per_batch(length, BATCH_TOKENS))
        rows = min(rows_per_batch(length, batch_tokens), needed)
        for span in batches.spans(len(numbers), rows):
            own = [pieces[number].piece for number in numbers[span]]
            scores = jax.device_get(_token_scores(model, packed(own, rows, length), moments))
            for row, (number, (tokens, start)) in enumerate(zip(numbers[span], own, strict=True)):
                found[number] = batches.take(batches.take(scores, row), slice(start - 1, len(tokens) - 1))
    for number, window in enumerate(pieces):
        parts[window.owner].append(found[number])
    return [batches.concatenate(own) for own in parts]


def _by_length(pieces: Sequence[Text], size: int) -> Iterator[tuple[list[int], int]]:
    groups: dict[int, list[int]] = {}
    for number, piece in enumerate(pieces):
        groups.setdefault(padded_length([piece], size), []).append(number)
    uniform = len({len(piece.tokens) for piece in pieces}) == 1
    return ((numbers, padded_length(pieces, size) if uniform else length) for length, numbers in groups.items())


@partial(jax.jit, static_argnums=2)
def _token_scores(model: "LanguageModel", tokens: jax.Array, moments: bool) -> TokenScores:
    return token_scores(model, tokens, moments=moments)


def chunk_scores(model: "LanguageModel", batch: Batch, size: int) -> tuple[np.ndarray, np.ndarray]:
    """What an audit sees of each text: its share of correct tokens as the output, and its mean loss per token."""
    scores = scored(model, _texts(model, batch))
    accuracies = np.array([each.correct.mean() for each in scores]).reshape(-1, 1)
    return batches.pad((accuracies, np.array([-each.log_likelihood.mean() for each in scores])), size)
