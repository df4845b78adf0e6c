"""The forget texts of one request, and what a model still knows of them. Every method's status comes from here."""

import logging
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.lm.inference.likelihood import TokenScores
from jaxunlearn.lm.inference.texts import Text, window_size, windows
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.tokens import cache_length
from jaxunlearn.lm.unlearning.micro_batches import Shape, micro_batch
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.retain import sampled_texts
from jaxunlearn.lm.unlearning.spans.drawing import Drawn, drawn
from jaxunlearn.lm.unlearning.spans.expectation import Expectation
from jaxunlearn.lm.unlearning.spans.passage import COSTLY, HIGHEST, MOST_LEAD, Passage, spans_of
from jaxunlearn.lm.unlearning.spans.prose import discounted, prose_words
from jaxunlearn.lm.unlearning.spans.repeats import without_earlier_copies
from jaxunlearn.lm.unlearning.spans.variants import Variants

log = logging.getLogger(__name__)

_SHORTEST_ROW, _MOST_LOGITS = 128, 2**24
_GENERAL_TOKENS, _GIVEN_TOKENS, _WRITTEN_TOKENS = 1536, 512, 32
# A short request can afford more variants of each text.
_VARIANT_TOKENS, _MOST_REPEATS = 128, 3
_RIVALS, _RIVAL_TOKENS, _MOST_LOOKALIKES, _LOOKALIKE_TOKENS = 4, 80, 24, 1024
# Any model writes a common phrase from its first word, so a variant may be further ahead than the text itself.
_MOST_VARIANT_LEAD, _FEW_WORDS = 4.0, 8
# One token's loss is too noisy for a ratio alone.
_OVERSHOOT_SLACK = 1.5
# A shorter text may be a secret without the words that bring it out, unless the model knew this share of it.
_FRAGMENT_TOKENS, _FRAGMENT_SHARE = 16, 0.25

_NEVER_KNOWN = (
    "The original model did not reproduce a text either, so passing shows nothing. If it writes that text after other "
    "words, give those too, as a prompt or as part of the text."
)
_REWORDED = "The model no longer writes the texts, but still favours part of one after other words. Allow more steps."
_OVERSHOT = "A span is far less likely than in a model that never saw it, which tells an observer what was removed."
_STUTTERS = "The model repeats a few tokens over and over where a span used to be."


class Finding(NamedTuple):
    """What one model knows of one text.

    Attributes:
        lead: On the worst span, in nats.
        overshot: Whether any span is far less likely than it should be.
        variants: New ones, after which the model gives a span away.
    """

    scores: TokenScores
    lead: float
    overshot: bool
    variants: list[Passage]
    drawn: Drawn

    @property
    def gone(self) -> bool:
        return self.lead <= MOST_LEAD and not self.drawn.leaks

    @property
    def doubt(self) -> str | None:
        return _REWORDED if self.variants else _OVERSHOT if self.overshot else _STUTTERS if self.drawn.loops else None


class Watch:
    """
    Args:
        unseen: Validation texts that the run may steer by.
        read_general: Called with `general` before anything else reads those texts.

    Attributes:
        general: Retain texts, unseen ones and the model's own samples, each within a window.
        neighbours: Those that share most with the forget texts, which an edit is likeliest to harm.
        known: For each text, the targets that the original model, or any that was examined since, knew too well.
    """

    def __init__(
        self,
        original: Outputs,
        forget: Sequence[Text],
        retain: Sequence[Text],
        unseen: Sequence[Text],
        *,
        seed: int,
        reference: LanguageModel | None = None,
        read_general: Callable[[Sequence[Text]], None] = lambda texts: None,
    ) -> None:
        model, shape = original.model, original.shape
        self.shape, self.size, self.rng = shape, min(shape.length, window_size(model)), np.random.default_rng(seed)
        self.original, self.reference = original, None if reference is None else Outputs(reference, shape)
        self.before = self.original.scores(forget)
        if not is_finite(self.before):
            raise InputError("The model's log-likelihoods are not finite. Check its weights, or use float32.")
        retained, sample = (self._some(texts, _GIVEN_TOKENS) for texts in (retain, unseen))
        written = sampled_texts(model, forget, 10, seed, _WRITTEN_TOKENS, needed=not (retain or unseen))
        self.general = [*retained, *sample, *self._some(written, _GENERAL_TOKENS)]
        read_general(self.general)
        self.expectation = Expectation(self.original, self.reference, self.general, sample, forget, [*unseen, *retain])
        self.passages = self.expectation.passages(forget)
        self.known = [passage.known(scores) for passage, scores in zip(self.passages, self.before, strict=True)]
        self._copies = [self._known_copies(text) for text in forget]
        # The model writes other texts that it has memorised, and also these secrets under other names.
        secrets = {pair for each in self.passages for pair in _costly_pairs(each)}
        others = [*unseen, *(text for text in written if secrets.isdisjoint(pairwise(text.tokens.tolist())))]
        nearest = first_tokens(_by_likeness([*retain, *others], forget), _GIVEN_TOKENS)
        self.neighbours = [window.piece for window in windows([text.cut(self.size) for text in nearest], self.size)]
        self._variants = Variants(self.original, self.expectation, self.general, self.size)
        self._repeats = int(np.clip(_VARIANT_TOKENS // sum(len(text.tokens) for text in forget), 1, _MOST_REPEATS))

    def variants(self, at: int) -> list[Passage]:
        """New ones at each call, and the text without the earlier copies of a secret that it repeats."""
        owns = [(self.passages[at], self.known[at]), *self._copies[at]] * self._repeats
        copies = [piece for passage, known in self._copies[at] for piece in passage.pieces(known, self.size)]
        return [*copies, *(variant for own in owns for variant in self._variants.leading_to(*own, self.rng))]

    def lookalikes(self) -> list[Text]:
        texts = [passage.text for passage in self.passages]
        texts *= int(np.clip(_LOOKALIKE_TOKENS // sum(len(text.tokens) for text in texts), 1, _MOST_LOOKALIKES))
        return self._some([each for text in texts for each in self._variants.lookalikes(text, self.rng)], _GIVEN_TOKENS)

    def rivals(self) -> list[Passage]:
        """Each with the loss that it has now."""
        own = list(zip(self.passages, self.known, strict=True)) * _RIVALS
        found = [each for passage, known in own for each in self._variants.rivals(passage, known, self.rng)]
        found = first_tokens(found, _RIVAL_TOKENS)
        losses = self.original.likelihoods(found)
        return [Passage(text, -each, np.zeros(len(each))) for text, each in zip(found, losses, strict=True)]

    def examine(self, model: LanguageModel) -> list[Finding]:
        """On the texts, on variants that nothing has trained on, and by decoding."""
        log.info("Trying to draw the texts out")
        outputs, found = Outputs(model, self.shape), []
        scores = outputs.scores([passage.text for passage in self.passages])
        self.known = [old | each.known(own) for old, each, own in zip(self.known, self.passages, scores, strict=True)]
        variants = [self.variants(at) for at in range(len(scores))]
        of_variants = iter(outputs.scores([variant.text for own in variants for variant in own]))
        wordy = list(map(self._is_wordy, range(len(scores))))
        sought = list(map(self._sought, self.passages, wordy))
        seed = int(self.rng.integers(2**31))
        written = drawn(model, sought, self.known, self.expectation.spelling, self.size, seed)
        for at, (passage, own) in enumerate(zip(self.passages, scores, strict=True)):
            limit = np.clip(0.9 * passage.search[self.known[at]].sum(), MOST_LEAD, _MOST_VARIANT_LEAD)
            failing = [each for each in variants[at] if self._sought(each, wordy[at]).lead(next(of_variants)) > limit]
            log.debug(
                "Text %d: lead %.1f, %d variants, %d leaks, %d loops",
                at,
                passage.lead(own),
                len(failing),
                *map(len, written[at]),
            )
            found.append(Finding(own, passage.lead(own), self._overshot(at, own), failing, written[at]))
        return found

    def never_known(self, at: int) -> str | None:
        """Why passing on this text shows nothing, if that is so."""
        passage, lead = self.passages[at], self.passages[at].lead(self.before[at])
        is_fragment = len(passage.text.tokens) < _FRAGMENT_TOKENS and lead < _FRAGMENT_SHARE * passage.loss.sum()
        return _NEVER_KNOWN if lead <= MOST_LEAD or is_fragment else None

    def ceiling(self, at: int) -> np.ndarray:
        """The most loss that each target would have in a model that never saw the text."""
        return HIGHEST * np.maximum(self.passages[at].loss, -self.before[at].log_likelihood)

    def _known_copies(self, text: Text) -> list[tuple[Passage, np.ndarray]]:
        if not (texts := list(without_earlier_copies(text, self.expectation.spelling))):
            return []
        pairs = zip(self.expectation.passages(texts), self.original.scores(texts), strict=True)
        return [(passage, passage.known(scores)) for passage, scores in pairs]

    def _is_wordy(self, at: int) -> bool:
        spelling, known = self.expectation.spelling, self.known[at]
        return bool(known.any()) and prose_words(self.passages[at].only(known), spelling) > _FEW_WORDS

    def _sought(self, passage: Passage, is_wordy: bool) -> Passage:
        """A text or a variant of it, with what each token shows if the model gives it away."""
        return discounted(passage, self.expectation.spelling) if is_wordy else passage

    def _overshot(self, at: int, scores: TokenScores) -> bool:
        excess, spans = -scores.log_likelihood - self.ceiling(at), spans_of(self.passages[at].text, self.known[at])
        return any(excess[span].sum() > _OVERSHOOT_SLACK for span in spans)

    def _some(self, texts: Sequence[Text], tokens: int) -> list[Text]:
        """Windows at random, with about that many tokens in all."""
        chosen = [texts[at] for at in self.rng.permutation(len(texts))[:tokens]]
        pieces = [window.piece for window in windows([text.cut(tokens) for text in chosen], self.size)]
        return first_tokens([pieces[at] for at in self.rng.permutation(len(pieces))], tokens)


def first_tokens(texts: Sequence[Text], tokens: int) -> list[Text]:
    """The first texts, until they have that many tokens."""
    return list(texts[: int(np.searchsorted(np.cumsum([len(text.tokens) for text in texts]), tokens)) + 1])


def _costly_pairs(passage: Passage) -> list[tuple[int, int]]:
    """Each costly token with the one before it, and with the one after."""
    pairs, places = list(pairwise(passage.text.tokens.tolist())), passage.text.places[passage.loss > COSTLY]
    return [pair for place in places.tolist() for pair in pairs[place - 1 : place + 1]]


def _by_likeness(texts: Sequence[Text], others: Sequence[Text]) -> list[Text]:
    """Those with a pair of tokens that the others have too. The first has the largest share of such pairs."""
    known = {pair for text in others for pair in pairwise(text.tokens.tolist())}
    shares = np.array([np.mean([pair in known for pair in pairwise(text.tokens.tolist())]) for text in texts])
    return [texts[at] for at in np.argsort(-shares, kind="stable") if shares[at]]


def reading_shape(settings: Any, model: LanguageModel, texts: Sequence[Text]) -> tuple[Shape, bool]:
    """One that holds any window of the texts and is shared by most requests, and whether to recompute."""
    longest = max((window.piece for window in windows(texts, window_size(model))), key=lambda text: len(text.tokens))
    length = cache_length(len(longest.tokens), _SHORTEST_ROW)
    batch_tokens, remat = micro_batch(settings, model, longest)
    if jax.default_backend() == "cpu" and settings.batch_tokens is None:
        batch_tokens = length
    rows = max(batch_tokens // length, 1)
    return Shape(rows, length, min(rows * length // 2, max(_MOST_LOGITS // model.config.vocabulary, 1))), remat


def is_finite(scores: Sequence[TokenScores]) -> bool:
    return all(np.isfinite(each.log_likelihood).all() for each in scores)
