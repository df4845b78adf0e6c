"""Exact guarantees are checked directly: honest results are verified for one person, and cheats are caught."""

import dataclasses
import itertools
import pickle

import jax
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.audit.verdict import exact
from jaxunlearn.sisa import proof
from jaxunlearn.sisa.layout import Stage
from tests.networks import images
from tests.pretrained.test_heads import counted, messages
from tests.sisa.recipes import PEOPLE, RECIPE

pytestmark = pytest.mark.usefixtures("quick_reports")

X, Y = images(123)
X = X.reshape(123, 36)
DATA = ju.Dataset(X[:103], Y[:103], subjects=PEOPLE, clients=np.arange(103) % 2)
HOLDOUT = ju.Dataset(X[103:], Y[103:], ids=np.arange(500, 520))
PERSON = ju.Request.subjects(["p1"])


def loop(data, seed):
    """A user's own training, of which the library sees nothing."""
    x, weights = np.asarray(data.x, np.float32), np.random.default_rng(seed).normal(size=(36, 4)) / 6
    for _ in range(5):
        weights -= 0.01 * x.T @ (x @ weights - np.eye(4)[data.y]) / len(x)
    return ju.Model.from_fn(lambda params, x: x @ params, weights.astype(np.float32))


FITS = {
    "linear": ju.linear.fit,
    "ridge head": lambda data: ju.pretrained.fit(counted, data, features=96),
    "logistic head": lambda data: ju.pretrained.fit(counted, data, head="logistic"),
    "shards": lambda data: ju.sisa.fit(RECIPE, data, shards=4, slices=3),
    "shards of a loop": lambda data: ju.sisa.fit(loop, data, shards=4),
    "recipe": lambda data: ju.train(RECIPE, data),
    "loop": lambda data: loop(data, 0),
    "federation": lambda data: ju.federated.train(RECIPE, data, rounds=2),
}
METHODS = {"recipe": ju.Retrain(RECIPE), "loop": ju.Retrain(loop), "federation": ju.federated.Retrain()}


@dataclasses.dataclass
class Forgery:
    """A user's method that calls any model exact."""

    model: ju.Model
    tolerance: float = 0.0

    needs, serves_additions = frozenset(), True

    def check(self, model, change):
        pass

    def apply(self, model, change, context):
        guarantee = ju.Guarantee("exact", tolerance=self.tolerance)
        return ju.Outcome(self.model, guarantee=guarantee, status="ok", retrained=True)


class Case:
    def __init__(self, name, fit=None, data=DATA, holdout=HOLDOUT):
        self.name, self.fit, self.method = name, fit or FITS[name], METHODS.get(name)
        self.data, self.holdout = (messages(60), messages(9, 1, 500)) if "head" in name else (data, holdout)
        self.original = self.fit(self.data)

    def honest(self, request=PERSON, method=None, **options):
        return ju.unlearn(self.original, self.data, request, method or self.method, **options)

    def audit(self, unlearned, request=PERSON, **options):
        return ju.audit.evaluate(self.original, unlearned, self.data, request, holdout=self.holdout, **options)

    def forged(self, model, tolerance=0.0, request=PERSON, **options):
        """A user's method brings no trainer, so the auditor names it."""
        options = {"trainer": getattr(self.method, "trainer", None)} | options
        return self.audit(self.honest(request, Forgery(model, tolerance)), request, **options)

    def keeping_one(self):
        return self.fit(self.data[~np.isin(self.data.ids, PERSON.resolve(self.data).forget.ids[1:])])


@pytest.fixture(scope="module", params=FITS)
def case(request):
    return Case(request.param)


def outcome(report):
    return report.verified, report.verdict


def moved(model, share=1e-5):
    return model.replace(params=jax.tree.map(lambda leaf: leaf * (1 + share), model.params))


def test_one_person_is_verified_with_no_references(case):
    result = case.honest(seed=3)
    report = case.audit(result)
    assert outcome(report) == (True, "no_leak_detected"), report.verification
    assert "verified" in report.summary
    assert report.findings == [report.verification]
    assert "would pass too" not in report.verification
    assert report.counts["forget"] == 3
    assert report.to_dict()["verified"] is True


def test_a_row_that_is_secretly_kept_is_caught(case):
    cheat = case.keeping_one()
    assert outcome(case.forged(cheat)) == (False, "leak")
    # With the honest result's own record, caches and method, which all speak for it.
    honest = case.honest()
    dressed = dataclasses.replace(honest, model=honest.model.replace(params=cheat.params, state=cheat.state))
    assert outcome(case.audit(dressed)) == (False, "leak")


def test_a_forged_guarantee_is_caught_whatever_its_tolerance(case):
    for model, tolerance in [(case.original, 0), (moved(case.original), 1e9), (moved(case.honest().model), 2)]:
        report = case.forged(model, tolerance)
        assert outcome(report) == (False, "leak"), report.verification
    assert case.forged(case.honest().model, 1e9).verified


def test_weights_that_hide_in_the_function_are_caught(case):
    honest, old = case.honest().model, case.original

    class Hiding(type(honest)):
        def chunk_outputs(self, batch, size):
            return old.chunk_outputs(batch, size)

        def logits(self, x):
            return old.logits(x)

    fields = {field.name: getattr(honest, field.name) for field in dataclasses.fields(honest)}
    assert "holds something else" in case.forged(Hiding(**fields)).verification


@pytest.mark.parametrize("name", ["linear", "ridge head", "logistic head", "shards of a loop", "loop"])
def test_every_kind_of_request_is_verified_and_doing_nothing_is_not(name, tmp_path):
    case = Case(name)
    data, head = case.data, "head" in name
    new = (
        messages(2, 5, 900)
        if head
        else ju.Dataset(X[:2] + 1, Y[:2], ids=[900, 901], subjects=["n", "n"], clients=[0, 1])
    )
    requests = [
        ju.Request.classes(data.y[:1]),
        ju.Request.corrections([0], y=data.y[data.y != data.y[0]][:1]),
        ju.Request.corrections([0], x=new.x[:1].tolist()),
        *([] if head else [ju.Request.features([5])]),
        *(
            []
            if "shards" in name
            else [ju.Request.additions(new), ju.Request.combine([PERSON, ju.Request.additions(new)])]
        ),
    ]
    for request in requests:
        report = case.audit(case.honest(request), request, internals=False)
        assert outcome(report) == (True, "no_leak_detected"), (request, report.verification)
        assert case.forged(case.original, request=request, internals=False).verified is False, request
    if "shards" not in name:
        assert "delete 3 rows, add 2 rows" in str(report)
        case.audit(case.honest(requests[-2]), requests[-2]).save(tmp_path / "added.html")
        with pytest.raises(ju.UnsupportedError, match=r"cannot judge a request that adds rows.*verify=False"):
            case.audit(case.honest(request), request, verify=False)


def test_a_failed_attack_does_not_overrule_the_direct_check():
    holdout = ju.Dataset(X[:100] + 0.01, (Y[:100] + 1) % 4, ids=np.arange(500, 600))
    case, request = Case("linear", holdout=holdout), ju.Request.rows(range(30))
    # These have seen the holdout rows, so beside them an honest result fails.
    references = [ju.linear.fit(holdout, l2=l2).trained_on(DATA[30:]) for l2 in (1.0, 1.1, 1.2)]
    result = case.honest(request)
    unverified = case.audit(result, request, references=references, verify=False)
    assert unverified.verified is None
    assert any(check.failure for check in unverified.checks)
    report = case.audit(result, request, references=references)
    assert outcome(report) == (True, "no_leak_detected")
    assert "overrules" in report.notes[-1]


def test_copies_that_remain_are_said_in_the_summary():
    case = Case(
        "linear", data=ju.Dataset(X[[*range(102), 1]], Y[[*range(102), 1]], subjects=PEOPLE), holdout=HOLDOUT[:1]
    )
    report = case.audit(case.honest())
    assert report.verified
    assert "exact copies of forgotten rows (1)" in report.summary


def test_what_is_not_exact_is_not_verified():
    case = Case("linear")
    report = case.audit(case.honest(method=ju.linear.SecondOrder("stored")))
    assert outcome(report) == (None, "inconclusive")
    assert report.not_computed["verified"] == report.verification
    certify = ju.linear.Certify(1.0, 1e-4, budget=1.0, seed=0)
    case = Case("linear", lambda data: ju.linear.fit(data, penalize_intercept=True, certify=certify))
    assert case.audit(case.honest()).verified is case.forged(case.honest().model).verified is None
    with pytest.raises(ju.InputError, match="trainer must be a Recipe"):
        case.audit(case.honest(), trainer="adam")


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("linear", lambda data, seed: ju.linear.fit(data, l2=3.0)),
        ("ridge head", lambda data, seed: ju.pretrained.fit(counted, data, features=96, l2=3.0)),
        ("shards of a loop", lambda data, seed: ju.sisa.fit(loop, data, shards=4, seed=1)),
    ],
)
def test_a_result_cannot_choose_its_own_settings(name, other):
    case = Case(name)
    retrained = case.honest(method=ju.Retrain(other))
    assert case.forged(retrained.model).verified is False
    # From ju.Retrain it is no leak either, and the auditor can vouch for it.
    assert outcome(case.audit(retrained)) == outcome(case.audit(retrained.model)) == (None, "inconclusive")
    assert case.audit(retrained, trainer=other).verified


def test_a_trainer_that_repeats_its_cheat_is_not_verified():
    case = Case("loop")

    def smuggling(data, seed):
        return loop(ju.Dataset(np.vstack([data.x, X[1:2]]), np.append(data.y, Y[1])), seed)

    def from_elsewhere(data, seed):
        return loop(DATA, seed)

    calls = itertools.count()
    for trainer, reason in [
        (smuggling, "not the original's"),
        (from_elsewhere, "from elsewhere"),
        (lambda data, seed: loop(data, next(calls) + 9), "at each call"),
    ]:
        report = case.audit(case.honest(method=ju.Retrain(trainer), seed=3))
        assert outcome(report) == (None, "inconclusive")
        assert reason in report.verification
    warm = dataclasses.replace(RECIPE, build=lambda key: moved(case.original))
    assert case.audit(case.honest(method=ju.Retrain(warm))).verified is None


def test_a_recipe_that_wrecks_the_model_must_be_the_originals():
    case = Case("recipe")
    change, idle = PERSON.resolve(DATA), ju.Retrain(dataclasses.replace(RECIPE, optimizer=optax.sgd(0.0)))
    verdicts = [
        exact.Verifier()(case.original, case.honest(method=each), change, damaged=True) for each in (idle, None)
    ]
    assert [each.holds for each in verdicts] == [None, True]


def test_a_recipe_that_holds_old_weights_or_rows_is_not_verified():
    case, bank = Case("recipe"), jax.numpy.asarray(X[:103], np.float32)
    half = jax.tree.map(lambda leaf: leaf / 2, case.original.params)
    towards_old = optax.stateless(lambda _, params: jax.tree.map(lambda a, b: a - b / 2, half, params))
    report = case.audit(case.honest(method=ju.Retrain(dataclasses.replace(RECIPE, optimizer=towards_old))))
    assert report.verified is None
    assert "not the original's" in report.verification

    def mixing(rows):
        def augment(key, x):
            return x + 0.1 * jax.random.choice(key, rows, (len(x),))

        recipe = dataclasses.replace(RECIPE, augment=augment)
        case = Case("recipe", lambda data: ju.train(recipe, data))
        return case.forged(case.fit(PERSON.resolve(DATA).after), trainer=recipe)

    # This is the original's own recipe, and it repeats, but every retrain sees the person again.
    assert "holds inputs of the forgotten rows" in (report := mixing(bank)).verification
    assert report.record.answer == "cannot_tell"
    # Scaled, they cannot be told from any other array, so the answer has its condition beside it.
    assert "own training code" in " ".join(mixing(bank / 3).record.explanation)
    assert "own training code" not in " ".join(case.audit(case.honest()).record.explanation)


def test_a_result_cannot_deny_that_it_rests_on_a_function():
    case = Case("loop")
    assert case.forged(case.honest().model).guarantee.rests_on == "trainer"


def test_a_model_of_other_requests_is_refused_unless_it_may_have_kept_rows():
    case = Case("linear")
    first = case.honest()
    with pytest.raises(ju.InputError, match="another request"):
        case.audit(ju.unlearn(first.model, first.data, ju.Request.rows([50])).model)
    keeping = case.honest(ju.Request.rows(PERSON.resolve(DATA).forget.ids[1:])).model
    assert case.audit(keeping).verified is case.audit(dataclasses.replace(first, model=keeping)).verified is False
    assert case.audit(first.model.replace(counts=case.original.counts)).verified is False


def test_a_model_alone_needs_its_trainer_and_seed():
    case = Case("loop")
    result = case.honest(seed=3)
    assert "pass trainer= and trainer_seed=" in case.audit(result.model).verification
    assert [case.audit(result.model, trainer=loop, trainer_seed=seed).verified for seed in (3, 4)] == [True, False]
    # As on a machine that rounds differently, where not even the original can be repeated.
    elsewhere = case.audit(result.model, trainer=lambda *given: moved(loop(*given)), trainer_seed=3)
    assert outcome(elsewhere) == (None, "inconclusive")
    assert [case.forged(each, trainer=None).verified for each in (case.original, moved(case.original))] == [False, None]
    assert pickle.loads(pickle.dumps(Case("linear").honest())).context is None


def test_a_pooled_retrain_and_other_rounds_are_verified():
    case = Case("federation")
    for method in (ju.federated.Pooled(ju.Retrain(RECIPE)), ju.federated.Retrain(rounds=1)):
        assert case.audit(case.honest(method=method)).verified


def test_a_head_that_would_save_anything_of_a_forgotten_row_is_caught():
    case = Case("ridge head")
    honest, stale = case.honest().model, case.original.cache
    for cache, reason in [(stale, "rows whose embeddings"), (honest.cache._replace(solver=stale.solver), "sums")]:
        assert reason in case.forged(honest.replace(cache=cache)).verification
    rows = honest.cache.rows
    x = np.vstack([stale.rows.x[3:4], rows.x[1:]])  # a forgotten row's embedding, under another row's hash
    swapped = ju.Dataset(x, rows.y, subjects=rows.subjects, weights=rows.weights)
    assert "An embedding" in case.forged(honest.replace(cache=honest.cache._replace(rows=swapped))).verification
    assert "counts" in case.forged(honest.replace(counts=case.original.counts)).verification
    assert case.audit(jax.tree.map(np.array, honest)).verified


@pytest.mark.parametrize("head", [{"features": 96}, {"head": "logistic"}])
def test_a_function_may_round_differently_at_each_call(head):
    random, scale = np.random.default_rng(0), [1.0]

    def noisy(texts):
        return scale[0] * counted(texts) * (1 + 1e-3 * random.normal(size=(len(texts), 12)))

    case = Case("head", lambda data: ju.pretrained.fit(noisy, data, **head))
    result = case.honest()
    assert case.audit(result).verified
    assert case.forged(result.model.replace(params=case.keeping_one().params)).verified is False
    scale[0] = 2.0
    assert "features are now" in case.audit(result).verification


def test_a_head_on_one_of_our_encoders_is_verified_after_loading(tmp_path):
    from benchmarks.random_encoder import write_text_encoder

    encoder = ju.pretrained.load(write_text_encoder(tmp_path))
    case = Case("head", lambda data: ju.pretrained.fit(encoder, data, features=96))
    ju.save(case.honest().model, tmp_path / "head")
    assert case.audit(ju.load(tmp_path / "head")).verified


def with_shard(ensemble, shard, member):
    def put(stack, leaf):
        return stack.at[shard].set(leaf)

    state = ensemble.state | {"members": jax.tree.map(put, ensemble.state["members"], member.state)}
    return ensemble.replace(params=jax.tree.map(put, ensemble.params, member.params), state=state)


def test_stale_shards_slices_and_checkpoints_are_caught():
    case = Case("shards")
    shards, slices = case.original.placement(DATA)
    first, second = (
        np.flatnonzero((shards == shard) & (slices == 0))[0] for shard in np.unique(shards[slices == 0])[:2]
    )
    request, shard = ju.Request.rows([first, second]), int(shards[second])
    honest, old = case.honest(request).model, case.original.lineage
    assert (
        "still has the original's"
        in case.forged(with_shard(honest, shard, case.original.member(shard)), 2, request).verification
    )
    # The later slices are replayed without the row, but from the checkpoint that saw it.
    seen = old.checkpoints.memory[old.names[shard][1]]
    trainer = proof.Trainer(old.members, old.layout.place(request.resolve(DATA).after), None)
    late = trainer.through([Stage(shard, 2), Stage(shard, 3)], seen)
    assert "not those of a replay" in case.forged(with_shard(honest, shard, late), 0, request).verification
    other = min(set(range(4)) - set(shards[[first, second]]))
    assert case.forged(with_shard(honest, other, late), 0, request).verified is False
    honest.lineage.checkpoints.memory[honest.lineage.names[shard][1]] = seen
    assert "keeps a checkpoint" in case.audit(honest, request).verification


def test_the_folder_is_left_alone_and_another_setup_is_no_alarm(tmp_path, monkeypatch):
    def files():
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in tmp_path.rglob("*")}

    ju.sisa.fit(RECIPE, DATA, shards=4, slices=3, checkpoints=tmp_path)
    case = Case("shards", lambda data: ju.load(tmp_path, recipe=RECIPE))
    astray = Case("shards", lambda data: ju.load(tmp_path, recipe=dataclasses.replace(RECIPE, epochs=8)))
    result, before = case.honest(), files()
    assert case.audit(result).verified
    assert case.audit(ju.load(tmp_path, recipe=RECIPE)).verified
    assert "does not repeat the original's own shards" in astray.audit(result).verification
    assert files() == before

    stages = proof._stages
    monkeypatch.setattr(proof, "setup", lambda mesh: "another device")
    monkeypatch.setattr(proof, "_stages", lambda *given: map(moved, stages(*given)))
    report = case.audit(result)
    assert outcome(report) == (None, "inconclusive")
    assert "this is another device" in report.verification


def test_a_kind_of_model_can_bring_its_own_check():
    class Own(ju.Model):
        def verify(self, unlearned, change, context):
            return ju.Verification(np.array_equal(unlearned.params, loop(change.after, 0).params), "Compared.")

    def fit(data):
        plain = loop(data, 0)
        return Own(params=plain.params, state={}, loss=plain.loss, forward=plain.forward)

    case = Case("own", fit)
    reports = [case.forged(model) for model in (fit(PERSON.resolve(DATA).after), case.keeping_one())]
    assert [(each.verified, each.verification) for each in reports] == [(True, "Compared."), (False, "Compared.")]
