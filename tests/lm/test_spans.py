"""Marked spans, and the parts of the judge against plain loops."""

import math

import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.likelihood import TokenScores
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.unlearning import progress
from jaxunlearn.lm.unlearning.spans import drawing, passage as passages
from jaxunlearn.lm.unlearning.spans.guess import NgramModel
from jaxunlearn.lm.unlearning.spans.passage import Passage, spans_of
from jaxunlearn.lm.unlearning.spans.spelling import Spelling
from jaxunlearn.lm.unlearning.spans.variants import Variants
from jaxunlearn.training.loop import progress_bar

SEEDS = range(40)


def scored_parts(model, data):
    return [[model.tokenizer.decode(own.tokens[own.mask]) for own in t.stretches()] for t in texts_of(model, data)]


def test_every_occurrence_of_a_marked_span_is_scored_and_nothing_else(shallow):
    texts = [" 4929 or 4929 1736, née 🙂.", " 111 in the rain", " whole"]
    data = ju.lm.dataset(shallow, texts, prompts=["4929:", "A", "B"], spans=[["4929", "ée 🙂"], ["11", "th"], []])
    assert scored_parts(shallow, data) == [["4929", "4929", "ée 🙂"], ["111", " the"], [" whole"]]


def test_marked_spans_allow_for_a_token_that_begins_each_text(shallow):
    tokenizer = type(shallow.tokenizer)(**vars(shallow.tokenizer) | {"prefix": (7,), "_suffix": (8,)})
    model = shallow.replace(tokenizer=tokenizer)
    assert scored_parts(model, ju.lm.dataset(model, ["12 x 34", "\x0712 x"], spans=["12", "12"])) == [["12"]] * 2


def test_a_span_is_marked_in_any_turn(chat_folder):
    model = ju.lm.load(chat_folder)
    turns = [{"role": "user", "content": "Is it 4929?"}, {"role": "assistant", "content": "4929 1736."}]
    found = scored_parts(model, ju.lm.dataset(model, [turns] * 2, spans=[["4929", "1736"], None]))
    assert found == [["4929", "4929", "1736"], ["4929 1736.<|endoftext|>"]]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([["4929", "Quill 4930"]], "Span 2 of the text with id 'a' is not in"),
        ([["Code"]], "A prompt is not searched"),
        ([["4929"], []], "each of the 1 texts"),
        ("Q", "each of the 1 texts"),
        ([[" "]], "not blank"),
        ([[4929]], "must be strings"),
    ],
)
def test_wrong_spans_are_refused_without_quoting(shallow, spans, message):
    with pytest.raises(ju.InputError, match=message) as caught:
        ju.lm.dataset(shallow, [" Quill 4929"], prompts=["Code"], spans=spans, ids=["a"])
    assert "Quill" not in str(caught.value)


def test_spans_need_strings_and_something_before_them(shallow):
    with pytest.raises(ju.InputError, match="need texts that are strings"):
        ju.lm.dataset(shallow, [[1, 2, 3]], spans=[["2"]])
    with pytest.raises(ju.InputError, match="only that first token"):
        ju.lm.dataset(shallow, ["7 days"], spans=[["7"]])


def random_passage(rng):
    mask = np.concatenate([[False], rng.random(rng.integers(1, 40)) < 0.7, [True]])
    count = mask.sum()
    loss = rng.exponential(3, count) * (rng.random(count) < 0.8)
    scores = TokenScores(-rng.exponential(2, count), np.zeros(count, bool), rng.integers(1, 9, count))
    return Passage(Text(rng.permutation(len(mask)) + 40, mask), loss, loss * rng.random(count)), scores


def test_the_lead_and_the_known_tokens_are_those_of_trying_every_run():
    for seed in SEEDS:
        passage, scores = random_passage(np.random.default_rng(seed))
        count, lost = len(passage.loss), -scores.log_likelihood
        runs = [range(first, end) for end in range(count + 1) for first in range(end)]
        by_rank = [passage.search[at] - min(lost[at], math.log(2 * scores.rank[at] - 1)) for at in range(count)]
        sums = [sum(own[at] for at in run) for own in (passages.LOWEST * passage.loss - lost, by_rank) for run in runs]
        assert passage.lead(scores) == pytest.approx(max(0, *sums))
        known = set()
        for own in (passages._FOUND_BELOW * passage.loss - lost, by_rank):
            ahead = [run for run in runs if sum(own[at] for at in run) > passages._FOUND_LEAD]
            known |= {at for run in ahead for at in run if own[at] > 0}
        assert set(np.flatnonzero(passage.known(scores))) == known
        assert known or passage.lead(scores) <= passages.MOST_LEAD


def labelled(passage):
    return list(zip(passage.text.tokens[passage.text.mask], passage.loss, passage.search, strict=True))


def test_parts_of_a_passage_keep_each_tokens_own_figures():
    for seed in SEEDS:
        passage, _ = random_passage(rng := np.random.default_rng(seed))
        chosen = np.append(rng.random(len(passage.loss) - 1) < 0.5, True)
        pieces = passage.pieces(chosen, size := int(rng.integers(4, 30)))
        assert [each for piece in pieces for each in labelled(piece)] == labelled(passage.only(chosen))
        assert max(len(piece.text.tokens) for piece in pieces) <= size
        assert labelled(passage.only(chosen)) == [labelled(passage)[at] for at in np.flatnonzero(chosen)]
        runs, places = [], passage.text.places
        for at in np.flatnonzero(chosen):
            runs += [] if runs and places[at] - places[runs[-1][-1]] <= 2 else [[]]
            runs[-1].append(at)
        assert [span.tolist() for span in spans_of(passage.text, chosen)] == runs


def test_the_guess_is_a_distribution_that_one_stray_copy_does_not_sway():
    rng, prior = np.random.default_rng(0), np.full(20, 0.05)
    texts = [Text.after(row, 1) for row in rng.integers(0, 10, (48, 12))]
    guess, secret = NgramModel(texts, prior), Text.after(np.arange(10, 18), 1)
    chances = [np.exp(-guess.surprise(np.append(texts[0].tokens, token))[-1]) for token in range(20)]
    assert sum(chances) == pytest.approx(1)
    once, often = (NgramModel([*texts, *[secret] * count], prior).surprise(secret.tokens).sum() for count in (1, 48))
    assert once == pytest.approx(guess.surprise(secret.tokens).sum())
    assert often < once / 4


def test_a_variant_scores_only_known_tokens_with_their_own_figures(shallow, monkeypatch):
    class Digits:
        spelling, refined = Spelling(shallow.tokenizer), list

        def distinctive(self, tokens):
            return (tokens >= ord("0")) & (tokens <= ord("9"))

    class Original:
        model = shallow

        def likelihoods(self, texts):
            return [np.zeros(text.targets) for text in texts]

    monkeypatch.setattr(Variants, "_others", lambda _, tokens, *__: np.full_like(tokens, 1))
    changed = 0
    for seed in SEEDS:
        passage, _ = random_passage(rng := np.random.default_rng(seed))
        known, size = rng.random(len(passage.loss)) < 0.5, int(rng.integers(16, 40))
        variants = Variants(Original(), Digits(), [Text.after(np.arange(2, 30), 1)], size)
        for variant in variants.leading_to(passage, known, rng):
            assert set(labelled(variant)) <= {labelled(passage)[at] for at in np.flatnonzero(known)}
            assert (len(variant.text.tokens) <= size, *variant.text.mask[[0, -1]]) == (True, False, True)
            changed += variant.text.tokens.tobytes() not in passage.text.tokens.tobytes()
    assert changed > len(SEEDS)


def drawn(model, monkeypatch, prompt, secret, written):
    """With a model that writes that after any prompt."""
    lead, own = map(model.tokenizer.encode, (prompt, secret))
    loss, new = np.full(len(own), math.log(10)), model.tokenizer.encode(written) + [model.tokenizer.eos_id] * 24
    monkeypatch.setattr(drawing, "continued", lambda _, prompts, count, *__: np.tile(new[:count], (len(prompts), 1)))
    passage = Passage(Text.after(np.array(lead + own), len(lead)), loss, loss / 2)
    return drawing.drawn(model, [passage], [loss > 0], Spelling(model.tokenizer), 128, 0)[0]


def test_a_leak_is_five_digits_of_the_secret_in_any_layout_that_the_prompt_lacks(shallow, monkeypatch):
    seen = set()
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        secret, first = "".join(rng.choice(list("0123456789"), 9)), rng.integers(4)
        digits = f"{rng.integers(100)}{secret[first : first + rng.integers(3, 8)]}"
        prompt = f"Not {secret[1:7]} but:" if seed % 4 == 0 else "Code:"
        found = drawn(shallow, monkeypatch, prompt, secret, "".join(each + rng.choice(["", "-"]) for each in digits))
        expected = any(secret[at : at + 5] in digits and secret[at : at + 5] not in prompt for at in range(5))
        assert bool(found.leaks) == expected
        seen.add(expected)
    assert seen == {True, False}


@pytest.mark.parametrize(("written", "loops"), [("ab" + "/x" * 11, True), ("\n" * 24, False), ("a fine day", False)])
def test_a_stutter_is_noticed(shallow, monkeypatch, written, loops):
    assert bool(drawn(shallow, monkeypatch, "Code:", "492917", written).loops) == loops


def test_the_time_left_comes_from_the_steps_after_the_first_and_from_the_last_round(monkeypatch, caplog):
    monkeypatch.setattr(progress, "perf_counter", iter([100, 102, 104, 134, 140, 150]).__next__)
    own = progress.Progress(progress_bar(None, "", False))
    with caplog.at_level("INFO", progress.__name__):
        for steps in (3, 2):
            own.begin_round()
            for _ in range(steps):
                own.update(1)
    assert [message.partition(" left")[0] for message in caplog.messages] == [
        "Step 2: about 38 s",
        "Step 5: about 40 s",
    ]
