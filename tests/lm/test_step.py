"""Two updates of every method, against PyTorch's autograd on each paper's loss, through transformers and peft."""

import copy
import dataclasses

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxunlearn as ju
from jaxunlearn.lm.hub.weights import layout
from jaxunlearn.lm.inference.texts import CONTEXT, PADDING, TARGET
from jaxunlearn.lm.lora import folder
from jaxunlearn.lm.unlearning.micro_batches import Shape
from jaxunlearn.lm.unlearning.retain import Retained
from jaxunlearn.lm.unlearning.trainer import Trainer
from tests.lm.peers import written

END, RATE = 271, 0.02
SGD = optax.sgd(RATE)
# A row's parts are context and answer in turn. The first three rows are forgotten, and the second has two answers.
PARTS = [(1, 22), (4, 5, 3, 6), (9, 2), (1, 11), (6, 13), (2, 3, 2, 4), (12, 3)]
RNG = np.random.default_rng(0)
ROWS = [[RNG.integers(40, 90, size).tolist() for size in sizes] for sizes in PARTS]
ROWS[1][1][-1] = END
METHODS = [
    ju.lm.GradientAscent.published(),
    ju.lm.GradDiff.published(),
    ju.lm.Npo.published(beta=0.3),
    ju.lm.SimNpo.published(beta=0.5, margin=4.0),
    ju.lm.Dpo.published(beta=0.3, refusals=["No."]),
    ju.lm.Wga.published(beta=0.2, retain="kl", remat=True),
    ju.lm.SatImp.published(beta1=0.1, beta2=20.0, retain=None),
    ju.lm.Undial.published(beta=3.0),
    ju.lm.CeU.published(),
    ju.lm.Pdu.published(dual_warmup=0, dual_rate=0.5),
    ju.lm.JensUn.published(),
    ju.lm.Rmu.published(),
]


@pytest.fixture(scope="module", params=["whole", "adapter"])
def pair(request, transformers, peer, tiny_folder, tmp_path_factory):
    """Gemma 2, for its cap on the logits and its sliding window."""
    theirs = written(transformers, "gemma2", base := tmp_path_factory.mktemp("base"), tiny_folder)
    theirs.set_attn_implementation("eager")
    ours = ju.lm.load(base)
    if request.param == "whole":
        return ours, theirs
    ours = ju.lm.with_lora(ours, rank=2, key=jax.random.key(0), targets=["q_proj", "down_proj"])
    moved = jax.tree.map(lambda leaf: RNG.normal(0, 0.1, leaf.shape).astype(np.float32), ours.params)
    ju.lm.save(ours := ours.replace(params=moved), adapter := tmp_path_factory.mktemp("adapter"), merge=False)
    return ours, peer("peft").PeftModel.from_pretrained(theirs, adapter, is_trainable=True).eval()


def dataset():
    tokens, roles = np.zeros((len(ROWS), 23), np.int32), np.full((len(ROWS), 23), PADDING, np.int8)
    for at, row in enumerate(ROWS):
        tokens[at, : sum(PARTS[at])] = np.concatenate(row)
        roles[at, : sum(PARTS[at])] = np.repeat(np.resize([CONTEXT, TARGET], len(row)), PARTS[at])
    return ju.Dataset({"tokens": tokens, "roles": roles}, partial=True)


@dataclasses.dataclass
class Read:
    """One row, alone and unpadded, at the positions that predict its answers."""

    logits: object
    hidden: object
    tokens: object
    place: object

    @classmethod
    def of(cls, torch, model, row):
        tokens = torch.tensor([token for part in row for token in part])
        place = torch.cat([torch.arange(len(part)) - (0 if at % 2 else 99) for at, part in enumerate(row)])
        out, scored = model(tokens[None], output_hidden_states=True), place[1:] >= 0
        found = out.logits[0, :-1].double(), out.hidden_states[1][0, :-1].double(), tokens[1:], place[1:]
        return cls(*(each[scored] for each in found))

    @property
    def log_p(self):
        return self.logits.log_softmax(-1).gather(1, self.tokens[:, None])[:, 0]


def papers_terms(torch, method, model, original, retain, encode):
    """The forget term and the retain term."""
    functional, name = torch.nn.functional, type(method).__name__

    def both(rows):
        with torch.no_grad():
            before = [Read.of(torch, original, row) for row in rows]
        return [Read.of(torch, model, row) for row in rows], before

    def pooled(reads):
        return Read(*map(torch.cat, zip(*(vars(each).values() for each in reads), strict=True)))

    def log_ratios(now, before):
        return torch.stack([a.log_p.sum() - b.log_p.sum() for a, b in zip(now, before, strict=True)])

    def preference(reward):
        return -2 / method.beta * functional.logsigmoid(method.beta * reward).mean()

    def js(p, q):
        return sum((torch.xlogy(each, each + 1e-300) - each * ((p + q) / 2).log()).sum(1).mean() for each in (p, q)) / 2

    def refusal(row):
        return [encode("No.") + [END] * (part[-1] == END) if at % 2 else part for at, part in enumerate(row)]

    def steered():
        u = torch.tensor(np.random.default_rng([0, 2]).random(32, np.float32))
        target = 5 * np.median(f0.hidden.norm(dim=1)) * u / u.norm()
        return sum(((each.hidden - target) ** 2).mean() for each in now) / len(now)

    now, before = both(ROWS[:3])
    f, f0 = pooled(now), pooled(before)
    true, p = functional.one_hot(f.tokens, 272), f.log_p.exp().detach()
    idea = functional.one_hot(torch.tensor(encode("No idea") * 9)[f.place], 272).double()
    forget = {
        "GradientAscent": lambda: f.log_p.mean(),
        "GradDiff": lambda: f.log_p.mean(),
        "Npo": lambda: preference(-log_ratios(now, before)),
        "SimNpo": lambda: preference(-torch.stack([each.log_p.mean() for each in now]) - method.margin),
        "Dpo": lambda: preference(log_ratios(*both(list(map(refusal, ROWS[:3])))) - log_ratios(now, before)),
        "Wga": lambda: (p**method.beta * f.log_p).mean(),
        "SatImp": lambda: (p**method.beta1 * (1 - p) ** method.beta2 * f.log_p).mean(),
        "Undial": lambda: functional.cross_entropy(f.logits, (f0.logits - method.beta * true).softmax(1)),
        "CeU": lambda: functional.cross_entropy(
            f.logits[f.place > 0], (f.logits.detach() - 1e9 * true).softmax(1)[f.place > 0]
        ),
        "Pdu": lambda: ((f.logits.max(1).values - f.logits.mean(1)) ** 2).mean(),
        "JensUn": lambda: js(f.logits.softmax(1), idea),
        "Rmu": steered,
    }[name]()
    if method.retain is None:
        return [forget]
    held, anchors = both(retain)
    r, r0 = pooled(held), pooled(anchors)
    return [
        forget,
        {
            "loss": -r.log_p.mean(),
            "kl": functional.kl_div(r.logits.log_softmax(1), r0.logits.softmax(1), reduction="batchmean"),
            "js": js(r.logits.softmax(1), r0.logits.softmax(1)),
            "activations": sum(((a.hidden - b.hidden) ** 2).mean() for a, b in zip(held, anchors, strict=True)) / 3,
        }[method.retain],
    ]


def by_name(model):
    if model.state:
        return {name.replace(".weight", ".default.weight"): each for name, each in folder.written(model)[1].items()}
    return layout(model.config).write(model.params)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
def test_the_updates_descend_the_papers_loss(pair, peer, monkeypatch, method):
    (ours, original), torch, name = pair, peer("torch"), type(method).__name__
    drawn, values, take, step = [], [], Retained.take, Trainer.step
    monkeypatch.setattr(Retained, "take", lambda *given: drawn.append(take(*given)) or drawn[-1])
    monkeypatch.setattr(Trainer, "step", lambda self, *a, **k: step(self, *a, **k) or values.append(self.values))
    # Several micro-batches, rows with several texts, and several chunks of logits to a term.
    monkeypatch.setattr(Shape, "of", lambda *_: Shape(2, 24, 7))
    method = dataclasses.replace(method, epochs=2, optimizer=SGD, retain_weight=3.0)
    result = ju.unlearn(ours, dataset(), ju.Request.rows(range(3)), method)

    theirs, weight = copy.deepcopy(original), 3.0
    trained = {key: each for key, each in theirs.named_parameters() if each.requires_grad}
    if name == "Rmu":
        trained = {k: v for k, v in trained.items() if "layers.0." in k and ("lora_" in k or "down_proj" in k)}
    for number in range(2):
        texts = [text.tokens.tolist() for text in drawn[number]] if drawn else []
        retain = [row for text in texts for row in ROWS[3:] if np.concatenate(row).tolist() == text]
        terms = papers_terms(torch, method, theirs, original, retain, ours.tokenizer.encode)
        # A loss over whole texts reaches the step as its slopes, so the step has its gradient and not its value.
        known = slice(name in ("Npo", "SimNpo", "Dpo"), None)
        assert_allclose(values[number][known], [term.item() for term in terms][known], rtol=2e-3, atol=1e-6)
        slopes = torch.autograd.grad(terms[0] + weight * sum(terms[1:]), list(trained.values()))
        for each, slope in zip(trained.values(), slopes, strict=True):
            each.data -= RATE * slope
        weight += 0.5 * (terms[1].item() - 0.3) if name == "Pdu" else 0

    found, start, expected = by_name(result.model), by_name(ours), theirs.state_dict()
    for key in start:
        change = expected[key].numpy() - start[key]
        assert change.any() == (key in trained)
        assert np.linalg.norm(found[key] - expected[key].numpy()) <= 2e-3 * np.linalg.norm(change), key
    assert list(map(id, jax.tree.leaves(result.model.state))) == list(map(id, jax.tree.leaves(ours.state)))
