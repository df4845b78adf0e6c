"""Free text: its terms, and the Arrow columns that hold what was made of each text. Stored rows depend on all of it."""

import hashlib
import itertools
import re
import unicodedata
from typing import Any

import numpy as np

from jaxunlearn.tables.arrow import contiguous, from_numpy, pa, pc, to_numpy
from jaxunlearn.tables.sums.vocabulary import Vocabulary, counted

HASH_BITS = 2048

# The letters of Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese, which put no spaces between words.
_UNSPACED = (
    "\u0e01-\u0e3a\u0e40-\u0e4e\u0e81-\u0ecd\u0f40-\u0fbc\u1000-\u103f\u1780-\u17d3\u3005\u3041-\u309f\u30a1-\u30fa"
    "\u30fc-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"
)
# Python counts no vowel sign of an Indian script as part of a word, which would leave only scraps of it.
_INDIC = "\u0900-\u0963\u0966-\u0df3"
_WORD, _ASCII_WORD, _RUN = re.compile(rf"[\w{_INDIC}]{{2,}}"), re.compile(r"\w\w+"), re.compile(f"([{_UNSPACED}]+)")
_BATCH = 2**14


def terms(text: str) -> list[str]:
    """Words as scikit-learn's vectorisers find them. Where there are no spaces: each character, and each pair."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    pieces = _RUN.split(unicodedata.normalize("NFC", text).lower())
    found = _WORD.findall(" ".join(pieces[::2]))
    for run in pieces[1::2]:
        found += [*run, *map("".join, itertools.pairwise(run))]
    return found


def have_words(text: Any, count: int) -> np.ndarray:
    """Which values have at least so many words, of two characters each where there are no spaces."""
    letter = r"[^\s\d[:punct:]]"
    spaced, unspaced = rf"{letter}(?:.*\s.*{letter}){{{count - 1}}}", f"(?:[{_UNSPACED}].*){{{2 * count}}}"
    return to_numpy(pc.match_substring_regex(text, f"(?s){spaced}|{unspaced}"), bool)


def term_lists(texts: Any) -> Any:
    """A list of terms for each text, and null for a null."""
    batches = (texts[at : at + _BATCH].to_pylist() for at in range(0, len(texts) or 1, _BATCH))
    lists = pa.concat_arrays([_lists([terms(each or "") for each in batch]) for batch in batches])
    return pa.ListArray.from_arrays(lists.offsets, lists.values, mask=contiguous(texts.is_null()))


def _lists(rows: list[list[str]]) -> Any:
    # No term has a space, so Arrow can cut them apart again, which is quicker than passing each one over.
    joined = " ".join(itertools.chain.from_iterable(rows)).encode()
    ends = np.array([0, len(joined)], np.int64)
    whole = pa.Array.from_buffers(pa.large_string(), 1, [None, pa.py_buffer(ends), pa.py_buffer(joined)])
    starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    return pa.ListArray.from_arrays(from_numpy(starts), pc.split_pattern(whole, " ").values[: int(starts[-1])])


def vocabulary_of(lists: Any) -> Vocabulary:
    """Of the texts that are not missing."""
    distinct, codes, starts = _coded(lists.drop_null())
    # UTF-8's bytes sort as Python's strings do.
    order = pc.sort_indices(distinct)
    ranks = to_numpy(order, np.int64).argsort()
    return Vocabulary.of(distinct.take(order).to_pylist(), counted(ranks[codes], starts, len(distinct)))


def term_counts(lists: Any, vocabulary: Vocabulary) -> Any:
    """A CSR matrix with a column for each term of the vocabulary. Other terms are left out."""
    distinct, codes, starts = _coded(lists)
    return counted(vocabulary.positions(distinct.to_pylist())[codes], starts, len(vocabulary))


def hashed_terms(lists: Any) -> np.ndarray:
    """For each text, `HASH_BITS` bits packed into bytes. Each of its terms sets the one that its hash names."""
    distinct, codes, starts = _coded(lists)
    digests = b"".join(hashlib.blake2b(each.encode(), digest_size=2).digest() for each in distinct.to_pylist())
    byte, bit = np.divmod(np.frombuffer(digests, "<u2")[codes] % HASH_BITS, 8)
    packed = np.zeros((len(lists), HASH_BITS // 8), np.uint8)
    np.bitwise_or.at(packed, (np.repeat(np.arange(len(lists)), np.diff(starts)), byte), (1 << bit).astype(np.uint8))
    return packed


def _coded(lists: Any) -> tuple[Any, np.ndarray, np.ndarray]:
    """The distinct terms, which of them each occurrence is, and where each text's begin."""
    coded = pc.dictionary_encode(contiguous(pc.list_flatten(lists)))
    starts = np.concatenate([[0], to_numpy(pc.list_value_length(lists), np.int64).cumsum()])
    return coded.dictionary, to_numpy(coded.indices, np.int32), starts


def vector_column(vectors: np.ndarray, places: Any) -> Any:
    """The row of `vectors` at each of `places`, or null."""
    return pa.FixedSizeListArray.from_arrays(from_numpy(vectors.ravel()), vectors.shape[1]).take(places)


def vectors_in(column: Any) -> np.ndarray:
    """A row for each, with zeros for a null."""
    column, width = contiguous(column), column.type.list_size
    dtype = np.uint8 if pa.types.is_uint8(column.type.value_type) else np.float32
    present = to_numpy(column.flatten(), dtype).reshape(-1, width)
    if not column.null_count:
        return present
    vectors = np.zeros((len(column), width), dtype)
    vectors[to_numpy(column.is_valid(), bool)] = present
    return vectors
