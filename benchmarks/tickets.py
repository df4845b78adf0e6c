"""A generated table of customers' messages, with numbers, categories and free text, and a pipeline for it.

Words follow Zipf's law with a long tail. They come in topics and in set phrases, which make columns correlated as in
real text, and a text may repeat its own words. Each person has a name that nobody else has. The label depends on the
words and on the other columns, with noise, and its classes are of unequal size.
"""

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

NUMBERS, CATEGORIES, TEXT = ["age", "tenure", "income", "spend"], ["plan", "region", "employer"], "text"
SHORT, LONG = 15, 100

_WORDS, _TOPICS, _TOPIC_WORDS = 400_000, 60, 400
_SYLLABLES = np.array([consonant + vowel for consonant in "bdfghklmnprstvz" for vowel in "aeiou"])
# The shares of a text's words that come from its topic, that finish a set phrase, and that repeat an earlier one.
_TOPICAL, _PHRASES, _REPEATS = 0.3, 0.12, 0.06


def table(rows: int, *, words: int = SHORT, classes: int = 2, seed: int = 0) -> tuple[pd.DataFrame, np.ndarray]:
    """The rows and their labels. A text has `words` words on average, and a person about three rows.

    The column "person" holds a name, which one in five of that person's texts ends with. It is not a feature.
    """
    rng = np.random.default_rng(seed)
    people = max(1, rows // 3)
    person, topic = rng.integers(people, size=rows), _zipf(rng, _TOPICS, rows, 0.8, 2)
    lengths = np.maximum(2, rng.lognormal(np.log(words) - 0.18, 0.6, rows).round().astype(int))
    tokens, starts = _tokens(rng, topic, lengths), np.cumsum(lengths) - lengths

    age = rng.normal(42, 13, people).clip(18, 90).round()
    income = rng.lognormal(10 + age / 100, 0.6).round(-2)
    frame = pd.DataFrame(
        {
            "age": age[person],
            "tenure": ((age - 18) * rng.beta(2, 4, people)).round(1)[person],
            "income": np.where(rng.random(people) < 0.05, np.nan, income)[person],
            "spend": (income[person] * rng.lognormal(-6, 0.8, rows)).round(2),
        }
    )
    scores = _standard(np.log1p(frame.fillna(frame.median()).to_numpy())) @ rng.normal(0, 0.3, (len(NUMBERS), classes))
    for name, count in zip(CATEGORIES, (4, 50, 1000), strict=True):
        codes = _zipf(rng, count, people, 1.3, 1)[person]
        frame[name] = np.char.add(f"{name}-", codes.astype(str))
        scores += rng.normal(0, 0.3, (count, classes))[codes]
    meanings = rng.standard_t(4, (_WORDS, classes)) * (rng.random((_WORDS, 1)) < 0.2)
    said = np.column_stack([np.add.reduceat(own[tokens], starts) for own in meanings.T]) / np.sqrt(lengths)[:, None]
    scores += 1.5 * _standard(said) + rng.normal(0, 0.8, (_TOPICS, classes))[topic]

    names = np.char.add("q", _spelt(np.arange(people)))[person]
    spelt, signed = _spelt(np.arange(_WORDS)).astype(object)[tokens].tolist(), rng.random(rows) < 0.2
    frame[TEXT] = [
        " ".join(spelt[start : start + length] + [name] * bool(signs))
        for start, length, name, signs in zip(starts, lengths, names.tolist(), signed, strict=True)
    ]
    frame["person"] = names
    return frame, (scores - scores.mean(axis=0) + rng.gumbel(size=scores.shape) - _rarity(classes)).argmax(axis=1)


def pipeline() -> Pipeline:
    """With scikit-learn's defaults, but for the classes' weights and room for the solver to meet its tolerance."""
    columns = ColumnTransformer(
        [
            ("numbers", make_pipeline(SimpleImputer(), StandardScaler()), NUMBERS),
            ("categories", OneHotEncoder(handle_unknown="ignore"), CATEGORIES),
            ("text", TfidfVectorizer(), TEXT),
        ]
    )
    return Pipeline([("columns", columns), ("model", LogisticRegression(class_weight="balanced", max_iter=1000))])


def _tokens(rng: np.random.Generator, topic: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The rank of each word of each text, end to end."""
    total = int(lengths.sum())
    tokens, place = (
        _zipf(rng, _WORDS, total, 1.0, 2.7),
        np.arange(total) - np.repeat(np.cumsum(lengths) - lengths, lengths),
    )
    own_words = 50 + _zipf(rng, 20_000, _TOPICS * _TOPIC_WORDS, 0.8, 30).reshape(_TOPICS, _TOPIC_WORDS)
    kind = np.searchsorted(np.cumsum([_TOPICAL, _PHRASES, _REPEATS]), rng.random(total))
    topical, phrases, repeats = (np.flatnonzero((kind == each) & (place >= min(each, 1))) for each in range(3))
    tokens[topical] = own_words[np.repeat(topic, lengths)[topical], _zipf(rng, _TOPIC_WORDS, len(topical), 1.1, 1)]
    partner = (np.arange(_WORDS) * rng.lognormal(0, 1, _WORDS)).astype(int) % _WORDS
    tokens[phrases] = partner[tokens[phrases - 1]]
    tokens[repeats] = tokens[repeats - 1 - rng.integers(place[repeats])]
    return tokens


def _zipf(rng: np.random.Generator, count: int, size: int, power: float, offset: float) -> np.ndarray:
    """Ranks under `count`. As in large corpora, the law steepens past a core of a few thousand words."""
    ranks = np.arange(count)
    cumulative = np.cumsum((ranks + offset) ** -power / (1 + ranks / 3000))
    return np.searchsorted(cumulative, rng.random(size) * cumulative[-1])


def _spelt(numbers: np.ndarray) -> np.ndarray:
    """A different word for each number, and a shorter one for a smaller."""
    words, rest = _SYLLABLES[numbers % len(_SYLLABLES)], numbers // len(_SYLLABLES)
    while rest.any():
        words = np.char.add(words, np.where(rest > 0, _SYLLABLES[rest % len(_SYLLABLES)], ""))
        rest = rest // len(_SYLLABLES)
    return np.char.add(words, "n")


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-12)


def _rarity(classes: int) -> np.ndarray:
    """The last class is about a tenth as common as the first."""
    return np.linspace(0, 3.5, classes)
