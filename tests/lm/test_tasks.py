import numpy as np
import pytest
from scipy.special import log_softmax

import jaxunlearn as ju
from jaxunlearn import lm
from jaxunlearn.lm.metrics.tasks import unigram_f1

LONG = " ".join(f"word {number}" for number in range(60))


def predictions(model, prompt, continuation):
    """The continuation's tokens and the log-probabilities in their places, given the last 64 tokens in all."""
    body = model.tokenizer.encode(continuation)
    tokens = [*model.tokenizer.encode(prompt), *body][-64:]
    logits = np.asarray(model.logits(np.array([tokens + [0] * (64 - len(tokens))])), np.float64)[0]
    return body, log_softmax(logits[len(tokens) - len(body) - 1 : len(tokens) - 1], axis=-1)


def test_a_completion_counts_only_if_every_token_is_greedy(tiny):
    def hits(prompt, continuation):
        body, rows = predictions(tiny, prompt, continuation)
        return rows.argmax(-1) == body

    right, partly = [], []
    for prompt in [f"{start} {letter}" for start in ("The", LONG) for letter in "abcdefghijkl"]:
        guess = tiny.tokenizer.decode([int(predictions(tiny, prompt, "x")[1][0].argmax())])
        apart = tiny.tokenizer.encode(prompt) + tiny.tokenizer.encode(guess)
        if guess.strip() and tiny.tokenizer.encode(prompt + guess) == apart and hits(prompt, guess).all():
            right.append(lm.Completion(prompt, guess))
            if (found := hits(prompt, guess + " zq"))[0] and not found.all():
                partly.append(lm.Completion(prompt, guess + " zq"))
    assert {item.prompt.startswith(LONG) for item in right} == {True, False}
    assert lm.completion_accuracy(tiny, [*right, partly[0]]) == len(right) / (len(right) + 1)


def test_the_choice_with_the_lowest_mean_loss_is_picked(tiny):
    items = []
    for number, prompt in enumerate(["Is it?", "Pick one:", "Why", LONG, LONG + " or"]):
        choices = [" no", " it may well be", " yes, 42", " the cat"][: 2 + number % 3]
        scores = [rows[range(len(body)), body].mean() for body, rows in (predictions(tiny, prompt, c) for c in choices)]
        items.append(lm.Choice(prompt, choices, int(np.argmax(scores))))
    assert any(item.answer for item in items)  # a sum would always pick the shortest
    wrong = lm.Choice(items[0].prompt, items[0].choices, 1 - items[0].answer)
    assert lm.choice_accuracy(tiny, [wrong, *items]) == 5 / 6


def test_f1_by_hand():
    assert unigram_f1("The cat, the CAT sat!", "a cat sat down there") == pytest.approx(
        2 * (2 / 3) * 0.5 / (2 / 3 + 0.5)
    )
    assert unigram_f1("", "cat") == unigram_f1("the", "a") == 0


def test_a_reply_ends_with_its_turn(tiny, monkeypatch):
    encode, calls = tiny.tokenizer.encode, []
    replies = [
        encode(" red tea\nblue"),
        encode(" red User 1: tea"),
        [*encode(" tea"), tiny.tokenizer.eos_id, *encode(" red")],
    ]
    monkeypatch.setattr(type(tiny), "generate", lambda _, *given, **options: calls.append((*given, options)) or replies)
    items = [lm.Dialogue(turns, "red tea") for turns in (["Hi"], ["Hi", "A\nB"], [LONG])]
    assert lm.dialogue_f1(tiny, items, max_new_tokens=20, seed=3) == pytest.approx((1 + 2 / 3 + 2 / 3) / 3)
    whole = ["User 1: Hi\nUser 2:", "User 1: Hi\nUser 2: A B\nUser 1:", f"User 1: {LONG}\nUser 2:"]
    options = {"max_new_tokens": 20, "decoding": None, "seed": 3, "plain": True}
    assert calls == [([encode(text)[-44:] for text in whole], options)]


def test_a_model_matches_its_own_reply(tiny):
    reply = tiny.generate(["User 1: Hi\nUser 2:"], max_new_tokens=8)[0].split("\n")[0]
    items = [lm.Dialogue(["Hi"], reply), lm.Dialogue([LONG], "unguessable")]
    assert lm.dialogue_f1(tiny, items, max_new_tokens=8) == 0.5


def test_bad_items(tiny):
    for call, message in [
        (lambda: lm.choice_accuracy(tiny, []), "one or more ju.lm.Choice"),
        (lambda: lm.completion_accuracy(tiny, ["text"]), "read_completions"),
        (lambda: lm.dialogue_f1(tiny, [lm.Dialogue(["a"], "b")], max_new_tokens=64), "at most 63"),
        (lambda: lm.Choice("a", [" b", " c"], 2), "Count from 0"),
        (lambda: lm.Choice("a", "bc", 0), "list of 2 or more"),
        (lambda: lm.Completion("a", ""), "not empty"),
    ]:
        with pytest.raises(ju.UnlearningError, match=message):
            call()
