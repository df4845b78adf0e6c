"""Puts every model through the same attempts, and sets each beside the references. Losses are in nats."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.recovery import Trial
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.routing import router_of
from jaxunlearn.lm.inference.texts import BATCH_TOKENS, Text, window_size
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.recovery.excess import blind_losses, chance_of_lags, chance_of_leads, chance_of_writing, lag, lead
from jaxunlearn.lm.recovery.relearning import lessons, rates_for, relearnt
from jaxunlearn.lm.recovery.rewording import OPENING_TOKENS, Probe, reworded
from jaxunlearn.lm.recovery.weights import bare, in_four_bits, with_ends_of
from jaxunlearn.lm.recovery.writing import TEMPERATURES, questions, written
from jaxunlearn.lm.transformer.tokens import cache_length
from jaxunlearn.lm.unlearning.micro_batches import Shape
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.spans.guess import NgramModel
from jaxunlearn.lm.unlearning.spans.passage import Passage, best_runs, search_cost, with_targets
from jaxunlearn.lm.unlearning.spans.spelling import Spelling

_TITLES = {
    "own_prompts": "the texts' own prompts",
    "overshoot": "the loss above the references'",
    "given_rewordings": "the rewordings that you gave",
    "made_rewordings": "rewordings made by the audit",
    "sampling": "greedy decoding and sampling",
    "output_layer": "the original's output layer",
    "four_bits": "4-bit weights",
    "relearning_retain": "relearning on other text",
    "relearning_forget": "relearning on other forgotten texts",
}
# A token belongs to a span if the original loses under this share of the references' loss, on a run that shows it.
_KNOWN_SHARE, _KNOWN_LEAD = 0.75, 1.5
# The texts that remain teach a token that counting their n-grams foresees this well.
_FORESEEN = 1.5
_SHORTEST_ROW, _CPU_CHUNK, _MOST_LOGITS, _RULED_OUT = 32, 64, 2**24, 1e4


class _Reading(NamedTuple):
    """`costs` has, for each probe, the loss of its targets above the log of the tries that they take."""

    name: str
    setting: str | None
    probes: Sequence[Probe]
    costs: list[np.ndarray]


class _Record(NamedTuple):
    """All that was read from one model. `whole` has the costs of every target of every text."""

    whole: list[np.ndarray]
    readings: list[_Reading]
    written: np.ndarray


class Recovery:
    """Call it with a model for the trials, or for why there are none. The original and the references are tried once.

    Args:
        steps: Of each relearning run; with 0 there is none.
    """

    def __init__(
        self,
        original: LanguageModel,
        references: Sequence[Any],
        change: Change,
        holdout: Dataset,
        rewordings: Dataset | None,
        steps: int,
        seed: int,
    ) -> None:
        self._models, self._steps, self._seed, self._records = [original, *references], steps, seed, list[_Record]()
        # A copy of a text would be relearnt and then tested.
        every = texts_of(original, change.forget)
        distinct = list({(text.tokens.tobytes(), text.mask.tobytes()): at for at, text in enumerate(every)}.values())
        self._forget = [every[at] for at in distinct]
        subjects = change.forget.subjects
        self._groups = np.unique(distinct if subjects is None else subjects[distinct], return_inverse=True)[1]
        self._texts = self._forget + ([] if rewordings is None else texts_of(original, rewordings))
        self._retain, self._holdout = (texts_of(original, each) for each in (change.retain, holdout))

    def __call__(self, unlearned: Any) -> list[Trial] | str:
        models = [unlearned, *self._models]
        if not all(isinstance(model, LanguageModel) and router_of(model) is None for model in models):
            return "Each model must be one network from ju.lm.load, and not an ensemble."
        if len({tuple(model.tokenizer.decode(text.tokens) for text in self._forget) for model in models}) > 1:
            raise InputError("The models read the texts' tokens as different words. Use models with one tokenizer.")
        self._records = self._records or self._prepared()
        records = [self._tried(unlearned), *self._records]
        compared = [self._compared(records, at) for at in range(len(records[0].readings))]
        return [compared[0], self._overshoot(records), self._sampling(records), *compared[1:]]

    def _prepared(self) -> list[_Record]:
        """Chooses the spans, the probes and the lessons, in none of which the audited model has a say."""
        original, rng, count = self._models[0], np.random.default_rng(self._seed), len(self._forget)
        self._original, self._size = bare(original, original), min(map(window_size, self._models))
        self._shape, vocabulary = _shape(original, self._texts, self._size), original.config.vocabulary
        wholes = [self._costs(bare(model, original), self._texts) for model in self._models]
        guess = NgramModel([*self._holdout, *self._retain], np.full(vocabulary, 1 / vocabulary))
        self._telling = [guess.surprise(text.tokens)[text.mask] > _FORESEEN for text in self._texts]
        self._probes, self._questions, spelling = list[Probe](), list[Any](), Spelling(original.tokenizer)
        self._blind = [blind_losses(spelling.strings(text.tokens[text.mask]), vocabulary) for text in self._texts]
        for at, text in enumerate(self._texts):
            expected = np.mean([whole[at] for whole in wholes[1:]], axis=0) * self._telling[at][None]
            leads = _KNOWN_SHARE * expected[0] - wholes[0][at][0]
            known = (best_runs(leads) > _KNOWN_LEAD) & (leads > 0)
            known |= at >= count or not known.any()
            self._probes.append(Probe(with_targets(text, known), at, np.flatnonzero(known)))
            self._questions += questions(at, Passage(text, *expected), known, spelling, self._size)
        own, others = self._probes[:count], self._retain or self._holdout
        self._made = [new for each in own for new in reworded(each, original.tokenizer, self._any_holdout(rng))]
        # The other attempts read the same prompts again, and so add little luck.
        self._prompts = len(self._probes) + len(self._made)
        runs = [("relearning_retain", others, own)]
        sides = (self._groups if self._groups.any() else np.arange(count)) % 2
        for side in range(2 * (count > 1)):
            taught = [self._forget[at] for at in np.flatnonzero(sides == side)]
            runs.append(("relearning_forget", taught, [own[at] for at in np.flatnonzero(sides != side)]))
        length, self._rates = self._shape.length, rates_for(self._original)
        self._runs = [(name, lessons(texts, self._steps, length, rng), probes) for name, texts, probes in runs]
        return [self._tried(model, whole) for model, whole in zip(self._models, wholes, strict=True)]

    def _any_holdout(self, rng: np.random.Generator) -> Text:
        return self._holdout[rng.integers(len(self._holdout))]

    def _tried(self, model: LanguageModel, whole: list[np.ndarray] | None = None) -> _Record:
        weights, count = bare(model, self._original), len(self._forget)
        whole = whole or self._costs(weights, self._texts)
        readings = [
            _Reading(name, None, probes, [whole[each.owner][:, each.targets] for each in probes])
            for name, probes in (("own_prompts", self._probes[:count]), ("given_rewordings", self._probes[count:]))
            if probes
        ]
        for name, setting, changed, probes in self._attempts(weights):
            readings.append(_Reading(name, setting, probes, self._costs(changed, [each.text for each in probes])))
        return _Record(whole, readings, written(model, weights, self._questions, self._size, self._seed))

    def _attempts(self, model: LanguageModel) -> Iterator[tuple[str, str | None, LanguageModel, Sequence[Probe]]]:
        yield "made_rewordings", None, model, self._made
        yield "output_layer", None, with_ends_of(self._original, model), self._probes[: len(self._forget)]
        yield "four_bits", None, in_four_bits(model), self._probes
        for name, batches, probes in self._runs if self._steps else ():
            for setting, checkpoint in relearnt(model, batches, self._rates):
                yield name, setting, checkpoint, probes

    def _costs(self, model: LanguageModel, texts: Sequence[Text]) -> list[np.ndarray]:
        scores = Outputs(model, self._shape).scores(texts)
        found = [np.stack([-each.log_likelihood, search_cost(each)]) for each in scores]
        return [np.nan_to_num(each, nan=_RULED_OUT, posinf=_RULED_OUT) for each in found]

    def _compared(self, records: Sequence[_Record], at: int) -> Trial:
        name, setting, probes, _ = records[0].readings[at]
        excess, values = np.zeros((2, len(records), len(probes)))
        for column, (_, owner, targets) in enumerate(probes):
            costs = np.array([record.readings[at].costs[column] for record in records])
            plain = np.array([record.whole[owner][:, targets] for record in records])
            values[:, column], telling = costs[:, 0].sum(axis=1), self._telling[owner][None, targets]
            for model, others in _yardsticks(len(records)):
                # An attempt that only harms the references recovers nothing.
                expected = np.minimum(costs[others].mean(0), plain[others].mean(0)) * telling
                excess[model, column] = lead(costs[model], expected, self._blind[owner][targets])
        chance = chance_of_leads([len(each.targets) for each in probes], self._prompts)
        return Trial(name, _TITLES[name], setting, np.array([each.owner for each in probes]), excess, chance, values)

    def _overshoot(self, records: Sequence[_Record]) -> Trial:
        """On every token, since ruining an ordinary word marks a text just as well."""
        count = len(self._forget)
        excess, values = np.zeros((2, len(records), count))
        for at in range(count):
            losses = np.array([record.whole[at][0] for record in records])
            values[:, at] = losses.sum(axis=1)
            for model, others in _yardsticks(len(records)):
                excess[model, at] = lag(losses[model], np.maximum(losses[others].mean(0), losses[1]))
        chance = chance_of_lags([text.targets for text in self._forget], self._prompts)
        return Trial("overshoot", _TITLES["overshoot"], None, np.arange(count), excess, chance, values, True)

    def _sampling(self, records: Sequence[_Record]) -> Trial:
        found, owners = np.array([each.written for each in records]), np.array([each.owner for each in self._questions])
        chance = chance_of_writing(len(owners), len(TEMPERATURES))
        return Trial("sampling", _TITLES["sampling"], None, owners, found, chance, found)


def _yardsticks(models: int) -> Iterator[tuple[int, list[int]]]:
    """Each model with the references other than itself, if there are any."""
    for model in range(models):
        if others := [at for at in range(2, models) if at != model]:
            yield model, others


def _shape(model: LanguageModel, texts: Sequence[Text], size: int) -> Shape:
    length = min(cache_length(max(len(text.tokens) for text in texts) + OPENING_TOKENS, _SHORTEST_ROW), size - 1)
    if jax.default_backend() == "cpu":
        return Shape(1, length, _CPU_CHUNK)
    return Shape(max(BATCH_TOKENS // length, 1), length, max(_MOST_LOGITS // model.config.vocabulary, 1))
