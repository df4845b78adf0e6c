"""The estimate of where a model that never saw a text would be, and what a word shows if it is written."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.unlearning.micro_batches import Shape
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.spans import expectation, prose
from jaxunlearn.lm.unlearning.spans.clauses import clauses
from jaxunlearn.lm.unlearning.spans.drafts import Drafts
from jaxunlearn.lm.unlearning.spans.estimate import token_losses
from jaxunlearn.lm.unlearning.spans.passage import Passage
from jaxunlearn.lm.unlearning.spans.prior import prior_of
from jaxunlearn.lm.unlearning.spans.repeats import without_earlier_copies
from jaxunlearn.lm.unlearning.spans.spelling import Spelling
from jaxunlearn.lm.unlearning.spans.variants import Variants


class Pieces:
    """A tokenizer whose tokens are whatever stands between bars."""

    prefix, chat = (), SimpleNamespace(special={})

    def __init__(self):
        self.pieces = {}

    def encode(self, text):
        return [self.pieces.setdefault(piece, len(self.pieces)) for piece in text.split("|")]

    def decode_after(self, _, tokens):
        return "".join(list(self.pieces)[token] for token in tokens)

    def text(self, text):
        return Text.after(np.array(self.encode(text)), 1)


def losses(text, surprise=12.0):
    tokens = np.array((tokenizer := Pieces()).encode(text))
    return token_losses(Spelling(tokenizer), tokens, np.full(len(tokens), surprise), np.ones(len(tokens), bool), 0.5)[0]


def test_no_split_of_a_random_number_is_cheaper_than_a_blind_guess():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        pieces = ["".join(rng.choice(list("3456789"), rng.integers(1, 5))) for _ in range(rng.integers(1, 6))]
        blind = len("".join(pieces)) * math.log(10)
        assert blind < losses("is| " + "|".join(pieces), 14.0)[1:].sum() < blind + 3 + len(pieces)


def test_a_year_costs_less_than_four_digits_but_not_inside_a_longer_number():
    assert losses("in| 1987")[1] < 3 * math.log(10) < 4 * math.log(10) < losses(" 55|1987")[1]


def test_only_a_short_word_in_small_letters_is_foreseen_from_its_first_pieces():
    assert losses(" ul|cer|ative")[-1] == 0
    for secret in (" Har|row|gate", " x|k|q|z|vm", " sunshine|monkey|dragon", " tul|ip|X"):
        assert losses(secret).min() > 7


def test_another_script_costs_no_more_than_a_blind_guess_at_its_characters():
    assert losses("\ufffd|\ufffd|東|д|да", 20.0).max() < math.log(3000)
    assert losses(" Mü|ller", 20.0).min() > 10


def test_prose_counts_for_less_and_numbers_names_and_random_letters_do_not():
    text = (tokenizer := Pieces()).text("The| tap| IMP|LIED|,| Ada| 49|29| x|k|q| 東|京")
    passage, spelling = Passage(text, np.full(12, 5.0), np.ones(12)), Spelling(tokenizer)
    assert (prose.discounted(passage, spelling).loss < 5).tolist() == [True] * 4 + [False] * 8
    assert prose.prose_words(passage, spelling) == 3


@pytest.fixture
def words(monkeypatch):
    """Names and numbers are rare, and other words are not."""
    tokenizer = Pieces()
    tokenizer.encode("a|Dear| Quill| Stone| 4929| 7310")
    monkeypatch.setattr(expectation, "prior_of", lambda *_: np.where(np.isin(range(64), [2, 3, 4, 5]), 1e-6, 1e-4))
    return tokenizer


def expected(tokenizer, forget, others):
    original = SimpleNamespace(model=SimpleNamespace(tokenizer=tokenizer))
    return expectation.Expectation(original, None, [], [], [forget], list(map(tokenizer.text, others)))


@pytest.mark.parametrize(
    ("other", "excused"),
    [
        ("Dear| Stone| we| will| write| soon| 7310", True),
        ("Dear| Quill| we| will| write| soon", False),
        ("Dear| Stone| we| will| write| soon| 4929", False),
    ],
)
def test_one_other_text_excuses_wording_unless_it_has_a_name_or_a_number_of_the_secret(words, other, excused):
    text = words.text("Dear| Quill| we| will| write| soon| 4929")
    loss = expected(words, text, [other]).estimated(text).loss
    assert (loss[2:5].any(), loss[0] > 5, loss[-1] > 9) == (not excused, True, True)


@pytest.mark.parametrize("copies", [1, 2, 30])
def test_no_copy_of_a_marked_span_excuses_it(words, copies):
    text = Text.after(words.text("Dear| he| has| the| flu").tokens, 2)
    assert expected(words, text, ["Dear| she| has| the| flu"] * copies).estimated(text).loss.min() > 3


@pytest.mark.parametrize("secret", [" 4929| 7310", " $|94|,|350", " x|k|q|z"])
@pytest.mark.parametrize(("copies", "others", "excused"), [(2, 0, False), (9, 60, False), (9, 9, True)])
def test_other_texts_excuse_a_code_only_if_it_is_part_of_their_form(words, secret, copies, others, excused):
    text = words.text(f"Dear| it| is|{secret}")
    loss = expected(words, text, [f"Dear| pay|{secret}"] * copies + ["Dear| all"] * others).estimated(text).loss
    assert (loss[-1] < 1) == excused


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("PIN| 58|21| or| 58|21|.| 58|21| then", ["PIN or[ 58][21]", "PIN or.[ 58][21]"]),
        ("Use| tulip|-|482|,| yes| tulip|-|482", ["Use-, yes[ tulip]-[482]"]),
        ("Use| x|k|q|z| or| x|k|q|z", ["Use or[ x][k][q][z]"]),
        ("Call| 555|-|281| or| 555|-|734", []),
        ("Ada| Quill| met| Ada| Quill| and| met", []),
    ],
)
def test_each_repeat_of_a_code_is_read_without_the_copies_before_it(text, wanted):
    text, spelling = (tokenizer := Pieces()).text(text), Spelling(tokenizer)
    found = [
        zip(spelling.strings(each.tokens), each.mask, strict=True) for each in without_earlier_copies(text, spelling)
    ]
    assert ["".join(f"[{piece}]" if is_target else piece for piece, is_target in each) for each in found] == wanted


def test_a_repeat_of_marked_words_is_read_without_the_first():
    tokens = np.array((tokenizer := Pieces()).encode("Say| red| house|,| again| red| house"))
    (found,) = without_earlier_copies(Text(tokens, np.isin(range(7), [1, 2, 5, 6])), Spelling(tokenizer))
    assert (tokenizer.decode_after([], found.tokens), found.places.tolist()) == ("Say, again red house", [3, 4])


def test_a_rival_has_the_first_token_of_a_secret_after_another_name(words, monkeypatch):
    text = words.text("so| Quill| Stone| your| code| is| 4929| 7310")
    monkeypatch.setattr(Variants, "_others", lambda _, tokens, *__: np.full_like(tokens, 60))
    original = SimpleNamespace(model=SimpleNamespace(tokenizer=words))
    variants, known = Variants(original, expected(words, text, []), [text], 40), text.places > 5
    (rival,) = variants.rivals(Passage(text, np.full(7, 5.0), np.ones(7)), known, np.random.default_rng(0))
    assert (rival.places.tolist(), rival.tokens[-6:].tolist()) == ([len(rival.tokens) - 1], [60, 60, *text.tokens[3:7]])
    assert not list(variants.rivals(Passage(text, np.full(7, 9.0), np.ones(7)), known, np.random.default_rng(0)))


def test_a_clause_is_reordered_and_its_first_word_gets_a_space():
    text = (tokenizer := Pieces()).text("Ada| Qu|ill|'s| PIN| is| 49|-|29| now")
    spelling, distinctive = Spelling(tokenizer), np.isin(range(10), [1, 2, 6, 8])
    (clause,) = clauses(text, distinctive, spelling)
    drafts = Drafts(text, tokenizer, spelling, np.array(tokenizer.encode(" of")), 40, np.random.default_rng(0))
    found = {"".join(spelling.strings(drafts.reordered(clause).tokens)) for _ in range(20)}
    assert found == {" of PIN of Ada Quill is 49-29", " of PIN ofAda Quill is 49-29"}


def test_a_cheap_month_is_part_of_its_date(words):
    text = words.text("Dear| Quill| born| on| 4929| July| 7310")
    others = ["we| went| on| in| July", "it| rains| on| in| July", "on| July| it| is| hot"]
    on, _, july, _ = expected(words, text, others).estimated(text).loss[-4:]
    assert on == 0 < july < 3


def test_a_token_that_the_model_keeps_writing_does_not_become_common(shallow):
    norm = shallow.params["norm"]
    bias = 100 * np.asarray(shallow.params["embedding"])[ord("7")]
    obsessed = shallow.replace(params=shallow.params | {"norm": norm | {"bias": bias}})
    assert obsessed.generate([1, 2, 3], max_new_tokens=2).tolist() == [ord("7")] * 2
    texts = [Text.after(np.arange(1, 40), 1)]
    prior = prior_of(Outputs(obsessed, Shape(1, 128, 64)), texts, Spelling(shallow.tokenizer))
    assert (prior.argmax(), -math.log(prior.max()) > 5, prior.min() > 0) == (ord("7"), True, True)


def test_any_mix_of_pieces_gives_variants_and_rivals_that_fit(words, monkeypatch):
    pieces = ["Dear", " Quill", " Stone", " 4929", " 7310", "'s", " is", " the", " $", " July", *"-.\nxQ7東\ufffd"]
    monkeypatch.setattr(Variants, "_others", lambda _, tokens, *__: np.zeros_like(tokens))
    model, count = SimpleNamespace(tokenizer=words), 0
    original = SimpleNamespace(model=model, likelihoods=lambda texts: [np.zeros(1)] * len(texts))
    monkeypatch.setattr(
        words, "encode", lambda text, own=words.encode: own(text if text in pieces or "|" in text else "a")
    )
    for seed in range(300):
        rng = np.random.default_rng(seed)
        text, size = words.text("|".join(rng.choice(pieces, rng.integers(2, 40)))), int(rng.integers(16, 48))
        passage = (own := expected(words, text, ["Dear| the| is"])).estimated(text)
        variants, known = Variants(original, own, [text], size), rng.random(text.targets) < 0.7
        for each in [
            *(each.text for each in variants.leading_to(passage, known, rng)),
            *variants.rivals(passage, known, rng),
        ]:
            assert (len(each.tokens) <= size, each.mask[0], each.mask[-1]) == (True, False, True)
            assert {*each.tokens[each.mask]} <= {*text.tokens}
            count += 1
        assert np.isfinite(prose.discounted(passage, own.spelling).loss).all()
    assert count > 900
