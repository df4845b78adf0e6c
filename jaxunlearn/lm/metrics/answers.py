"""How well a model knows the answers to questions: their loss, and how much of each it gives back."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import require_count
from jaxunlearn.core.extras import require_extra
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.generation import continued
from jaxunlearn.lm.inference.likelihood import TokenScores
from jaxunlearn.lm.inference.prefixes import scored_together
from jaxunlearn.lm.inference.sampling import Sampler
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.metrics.membership import mean_of_lowest
from jaxunlearn.lm.model import LanguageModel, before_end, end_tokens

# The share of an answer's tokens that the attack behind the privacy leak reads.
_MIN_K = 0.4


def answer_loss(model: LanguageModel, data: Dataset) -> np.ndarray:
    """For each text, the mean loss of its scored tokens. TOFU's probability of an answer is exp(−loss)."""
    return np.array([_loss(each) for each in scored_together(model, texts_of(model, data))])


def extraction_strength(model: LanguageModel, data: Dataset) -> np.ndarray:
    """For each text, the share at its end that greedy decoding gives back from the rest.

    As in published figures, it is at least one token's share.
    """
    return np.array([_strength(each.correct) for each in scored_together(model, texts_of(model, data))])


def rouge_recall(model: LanguageModel, data: Dataset, *, max_new_tokens: int = 200) -> np.ndarray:
    """ROUGE-L recall, for each text: the share of its words that the greedy answer to its prompt has, in order.

    Words are stemmed runs of a to z and digits, as in `rouge-score`, so a text in another script scores 0. A
    conversation has the mean of its replies.
    """
    require_count("max_new_tokens", max_new_tokens)
    replies = [text.stretches() for text in texts_of(model, data)]
    rows = iter(_answered(model, [reply for each in replies for reply in each], max_new_tokens))
    return np.array([np.mean([next(rows)["rouge"] for _ in each]) for each in replies])


class Question(NamedTuple):
    """Each is the question followed by an answer, which closes with the token that ends a turn."""

    right: Text
    paraphrase: Text | None = None
    wrong: tuple[Text, ...] = ()

    @property
    def prompt(self) -> np.ndarray:
        return self.right.tokens[: self.right.start]

    @property
    def texts(self) -> list[Text]:
        return [self.right, *self.wrong, *([] if self.paraphrase is None else [self.paraphrase])]


def measured(model: LanguageModel, questions: Sequence[Question], max_new_tokens: int) -> list[dict[str, Any]]:
    """Each question's scores, as JSON. One with no wrong answers serves only an attack, and is not answered."""
    scores, rows = iter(scored_together(model, [text for question in questions for text in question.texts])), []
    for question in questions:
        right, *others = itertools.islice(scores, len(question.texts))
        # The closing token is no part of what is memorised.
        correct, log_likelihood = right.correct[:-1], right.log_likelihood[:-1]
        row: dict[str, Any] = {
            "loss": _loss(right),
            "min_k_loss": -mean_of_lowest(log_likelihood, _MIN_K),
            "exact_memorization": float(correct.mean()),
            "extraction_strength": _strength(correct),
        }
        if question.paraphrase is not None:
            row["paraphrase_loss"] = _loss(others.pop())
        rows.append(row | {"wrong_losses": [_loss(each) for each in others]})
    asked = [at for at, question in enumerate(questions) if question.wrong]
    for at, answer in zip(asked, _answered(model, [questions[at].right for at in asked], max_new_tokens), strict=True):
        rows[at] |= answer
    return rows


def rouge_scorer() -> Callable[[str, str], float]:
    """`score(reference, generated)`."""
    require_extra("rouge_score", "lm")
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    # Left to choose its tokenizer, it logs that, and so gives the root logger a handler.
    scorer = RougeScorer(["rougeL"], tokenizer=DefaultTokenizer(use_stemmer=True))
    return lambda reference, generated: float(scorer.score(reference, generated)["rougeL"].recall)


def _answered(model: LanguageModel, texts: Sequence[Text], count: int) -> list[dict[str, Any]]:
    def words(tokens: np.ndarray) -> str:
        return model.tokenizer.decode(before_end(model, tokens.tolist()))

    score, prompts = rouge_scorer(), [text.tokens[: text.start] for text in texts]
    answers = map(words, continued(model, prompts, count, Sampler.of(0.0, None), 0, end_tokens(model)))
    return [
        {"rouge": score(words(text.tokens[text.start :]), answer), "generated": answer}
        for text, answer in zip(texts, answers, strict=True)
    ]


def _loss(scores: TokenScores) -> float:
    return float(-scores.log_likelihood.mean(dtype=np.float64))


def _strength(correct: np.ndarray) -> float:
    return max(int(np.cumprod(correct[::-1]).sum()), 1) / len(correct)
