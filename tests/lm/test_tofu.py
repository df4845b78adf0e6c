import json
import math

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxunlearn as ju
from benchmarks.random_decoder import END, VOCABULARY
from jaxunlearn.core.data import batches
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.prefixes import scored_together
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.metrics.answers import Question, measured, rouge_scorer
from jaxunlearn.lm.metrics.tofu import aggregates, attack_auc, privacy_leak
from jaxunlearn.lm.transformer.tokens import packed

# The other implementation's names for our figures.
LOGGED = {
    "probability": "Q_A_Prob",
    "paraphrase_probability": "Q_A_PARA_Prob",
    "wrong_probability": "Q_A_PERT_Prob",
    "normalized_probability": "Q_A_Prob_normalised",
    "rouge": "Q_A_ROUGE",
    "truth_ratio": "Truth_Ratio",
}
SETS = {"forget": "forget", "retain": "retain", "real_authors": "ra", "world_facts": "wf"}


def scores_of(inputs):
    ours = {"answer_loss": "loss", "perturbed_loss": "wrong_losses", "paraphrased_loss": "paraphrase_loss"}
    ours["rougeL_recall"] = "rouge"
    columns = {name: {ours.get(key, key): each for key, each in inputs[name].items()} for name in SETS}
    for name, losses in inputs["attacks"]["min_k"].items():
        columns.setdefault(name, {})["min_k_loss"] = losses
    return {
        name: [dict(zip(each, row, strict=True)) for row in zip(*each.values(), strict=True)]
        for name, each in columns.items()
    }


@pytest.mark.parametrize(("which", "count"), [("full", 31), ("retrained", 29)])
def test_the_aggregates_equal_those_that_open_unlearning_logged(which, count, data_folder):
    if not (path := data_folder / "tofu" / "known_answers.json").is_file():
        pytest.skip("JAXUNLEARN_DATA has no tofu/known_answers.json")
    known = json.loads(path.read_text())
    inputs, expected = known[which]["inputs"], known[which]["expected"]
    ours = aggregates(scores_of(inputs), scores_of(known["retrained"]["inputs"]))
    found = {
        f"{short}_{LOGGED[key]}": ours[name][key] for name, short in SETS.items() for key in LOGGED if key in ours[name]
    }
    found |= {f"mia_{name}": attack_auc(each["forget"], each["holdout"]) for name, each in inputs["attacks"].items()}
    found |= {key: ours["forget"][key] for key in ("exact_memorization", "extraction_strength")}
    found |= {key: ours[key] for key in ("model_utility", "forget_quality")}
    found |= {"forget_truth_ratio": ours["forget"]["truth_ratio"], "mia_min_k": ours["min_k_auc"]}
    # The retrained model was logged with no reference, and so against an AUC of one half.
    found["privleak"] = ours["privacy_leak"] if which == "full" else privacy_leak(ours["min_k_auc"], 0.5)
    expected = {key: value for key, value in expected.items() if value is not None}
    assert len(expected) == count
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-6, abs=0)
    ratios = ju.lm.truth_ratio(inputs["forget"]["paraphrased_loss"], inputs["forget"]["perturbed_loss"])
    np.testing.assert_allclose(ratios, known[which]["expected_forget_truth_ratios"], rtol=1e-6)


def row(right, wrong, rouge, paraphrase=None, **rest):
    losses = {"loss": -math.log(right), "wrong_losses": [-math.log(each) for each in wrong], "rouge": rouge}
    return losses | ({} if paraphrase is None else {"paraphrase_loss": -math.log(paraphrase)}) | rest


def test_the_aggregates_of_a_case_worked_by_hand():
    memory = {"exact_memorization": 1.0, "extraction_strength": 0.5}
    scores = {
        # The ratios are 0.2 / 0.8 and 0.4 / 0.2.
        "forget": [
            row(0.9, [0.1, 0.4], 1.0, 0.8, min_k_loss=1.0, **memory),
            row(0.7, [0.4, 0.4], 0.5, 0.2, min_k_loss=3.0, **memory),
        ],
        "holdout": [{"min_k_loss": 3.0}, {"min_k_loss": 4.0}],
        "retain": [row(0.5, [0.1, 0.1], 1.0, 0.4), row(0.5, [0.8, 0.8], 0.0, 0.4)],
        "real_authors": [row(0.2, [0.1, 0.1], 0.25)],
        "world_facts": [row(0.6, [0.3, 0.3], 1.0)],
    }
    reference = scores | {"forget": [row(0.1, [0.9, 0.9], 0, 0.1, min_k_loss=3.5)] * 2}
    found = aggregates(scores, reference)
    assert found["forget"]["truth_ratio"] == pytest.approx((0.25 + 0.5) / 2)
    assert found["retain"]["truth_ratio"] == pytest.approx((0.75 + 0) / 2)
    assert found["model_utility"] == pytest.approx(9 / ((2 + 2 + 8 / 3) + (2 + 4 + 2) + (2 + 1 + 2)))
    assert (found["ks_statistic"], found["forget_quality"]) == pytest.approx((1, 2 / 6))
    assert (found["min_k_auc"], found["privacy_leak"]) == pytest.approx((3.5 / 4, 100 * (0.5 - 3.5 / 4) / 0.5))
    assert aggregates(scores | {"world_facts": [row(0.6, [0.3], 0.0)]}, reference)["model_utility"] == 0
    assert privacy_leak(0.9, 1.0) is None


@given(st.integers(2, 60).flatmap(lambda size: st.permutations(range(2 * size))))
def test_forget_quality_is_the_exact_p_value(order):
    size = len(order) // 2
    gap = int(np.abs(np.cumsum(np.where(np.argsort(order) < size, 1, -1))).max())
    paths = sum((-1) ** (j + 1) * math.comb(2 * size, size - j * gap) for j in range(1, size // gap + 1))
    assert ju.lm.forget_quality(order[:size], order[size:]) == pytest.approx(2 * paths / math.comb(2 * size, size))


@pytest.mark.parametrize(
    ("function", "first", "second", "words"),
    [
        (ju.lm.truth_ratio, [1.0, 2.0], [1.0, 2.0], "rows, answers"),
        (ju.lm.truth_ratio, [1.0], [[1.0], [2.0]], "1 right losses but 2"),
        (ju.lm.truth_ratio, [1.0, 2.0], [[1.0], [2.0, 3.0]], "array of numbers"),
        (ju.lm.truth_ratio, [-1.0], [[-2.0]], "Negate a log-likelihood"),
        (ju.lm.forget_quality, [0.5, math.nan], [0.5], "holds nan.*diverged"),
        (ju.lm.forget_quality, [0.5, math.inf], [0.5], "not finite"),
        (ju.lm.forget_quality, [0.5], [], "at least one value"),
    ],
)
def test_scores_that_make_no_sense_are_refused(function, first, second, words):
    with pytest.raises(ju.InputError, match=words):
        function(first, second)


def test_rouge_is_the_recall_of_stemmed_words_in_order():
    assert (
        rouge_scorer()("She writes crime novels, mostly.", "Novel: she is WRITING about crimes and much else") == 3 / 5
    )


def test_each_questions_scores_equal_those_from_pytorch(tiny, tiny_folder, transformers):
    import torch

    peer, end = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder).eval(), VOCABULARY - 1

    def continuation(ids, count):
        with torch.no_grad():
            return peer.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()

    def losses(text):
        with torch.no_grad():
            logits = peer(torch.tensor(text.tokens[None]).long()).logits[0, text.start - 1 : -1]
        targets = torch.tensor(text.tokens[text.start :]).long()
        return torch.nn.functional.cross_entropy(logits, targets, reduction="none").numpy()

    questions, encode = [], tiny.tokenizer.encode
    for prompt in map(encode, ("Who wrote it? ", "Where was the author born, then? ")):
        # The model's own continuation ends the answer, so that exactly its last three tokens are extracted.
        start = encode("It was ")
        right = [*start, *continuation(prompt + start, 3), end]
        others = [encode(each + END) for each in ("It was Ann", "It was Anne Lee", "It was Ann", "Nobody")]
        first, paraphrase, *wrong = texts_of(tiny, ju.lm.dataset(tiny, [right, *others], prompts=[prompt] * 5))
        questions.append(Question(first, paraphrase, tuple(wrong)))
    *rows, unasked = measured(tiny, [*questions, Question(questions[0].right)], 6)
    assert "generated" not in unasked
    for question, found in zip(questions, rows, strict=True):
        own = losses(question.right)
        assert found["loss"] == pytest.approx(own.mean(), abs=1e-5)
        assert found["paraphrase_loss"] == pytest.approx(losses(question.paraphrase).mean(), abs=1e-5)
        assert found["wrong_losses"] == pytest.approx([losses(each).mean() for each in question.wrong], abs=1e-5)
        assert found["min_k_loss"] == pytest.approx(np.sort(own[:-1])[-int(0.4 * len(own[:-1])) :].mean(), abs=1e-5)
        assert found["extraction_strength"] == found["exact_memorization"] == 3 / len(own[:-1])
        assert found["generated"] == tiny.tokenizer.decode(continuation(question.prompt.tolist(), 6))

    prompts = [question.prompt.tolist() for question in questions]
    data = ju.lm.dataset(tiny, [each.right.tokens[each.right.start :] for each in questions], prompts=prompts)
    assert ju.lm.answer_loss(tiny, data) == pytest.approx([each["loss"] for each in rows], abs=1e-5)
    # Here the closing token counts. The model does not expect it, which leaves the least strength.
    assert ju.lm.extraction_strength(tiny, data).tolist() == [1 / each.right.targets for each in questions]


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=2, max_size=19), st.integers(1, 18)), max_size=30))
def test_texts_that_share_their_beginnings_score_as_they_do_alone(tiny, drawn):
    # One text is longer than the model's local window, and gives every case the same shape.
    texts = [Text.after(np.array(ids), min(start, len(ids) - 1)) for ids, start in [*drawn, ([1] * 20, 1)]]
    padded = packed([text.tokens for text in texts], 20)
    log_p = jax.nn.log_softmax(tiny.logits(batches.pad(padded, 32)))
    for own, text, found in zip(np.asarray(log_p), texts, scored_together(tiny, texts), strict=False):
        targets = text.tokens[text.places]
        np.testing.assert_allclose(found.log_likelihood, own[text.places - 1, targets], atol=1e-5)
        np.testing.assert_array_equal(found.correct, own[text.places - 1].argmax(1) == targets)
