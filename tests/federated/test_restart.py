"""A client, a person or a class leaves by the short retrain."""

import dataclasses
from functools import cache

import jax
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.federated import ClassPruning, Pooled, Restart, Retrain
from jaxunlearn.federated.client.erasures import remaining
from jaxunlearn.federated.messages import Round, Update
from jaxunlearn.federated.methods.restart import restarting
from jaxunlearn.federated.model import Federation, Leaving, as_federated, record_of, with_record
from jaxunlearn.federated.server.rounds import Server, short_training
from jaxunlearn.federated.simulation import Simulation
from tests.federated import federations
from tests.networks import bits


def rows(count, seed, **columns):
    y = np.arange(count) % 3
    return ju.Dataset(np.random.default_rng(seed).normal(2 * np.eye(4)[y], 0.3).astype("f"), y, **columns)


def linear(key):
    return ju.Model.from_fn(_affine, {"w": 0.3 * jax.random.normal(key, (4, 3)), "b": np.zeros(3, "f")})


def _affine(params, x):
    return x @ params["w"] + params["b"]


RECIPE = ju.Recipe(linear, optax.sgd(0.1), epochs=1, batch_size=16)
NAMES = np.array(["east", "north", "south", "west"])
DATA = rows(128, 0, clients=NAMES.repeat(32), subjects=[f"person {at // 4}" for at in range(128)])
VALIDATION, PRETRAINED = rows(300, 1), np.float32(0.9 * np.eye(4, 3) + 0.01)
NORTH, ANN = ju.Request.clients(["north"]), ju.Request.subjects(["person 2"])


@cache
def trained(seed=0):
    return ju.federated.train(RECIPE, DATA, rounds=30, clients_per_round=2, seed=seed)


@cache
def without(request):
    return ju.unlearn(trained(), DATA, request, validation=VALIDATION)


def barely_moving(weights):
    """From a start that is not drawn, so that the recipe's own optimiser stays."""
    start = {"w": weights, "b": np.zeros(3, "f")}
    return dataclasses.replace(RECIPE, build=lambda key: ju.Model.from_fn(_affine, start), optimizer=optax.sgd(1e-5))


def accuracy(model):
    return np.mean(model.predict(VALIDATION) == VALIDATION.y)


def test_a_client_leaves_in_a_fifth_of_the_rounds_and_the_audit_verifies_it():
    result = without(NORTH)
    assert (type(result.method), result.status, str(result.guarantee)) == (Restart, "ok", "exact (bitwise)")
    assert set(result.data.clients) == set(result.model.clients) == {"east", "south", "west"}
    assert accuracy(result.model) >= accuracy(trained()) - 0.02 > 0.95
    # Three clients of two batches each, and 15 floats both ways.
    assert [result.diagnostics[name] for name in ("rounds", "local_steps", "bytes")] == [6, 6 * 3 * 2, 6 * 3 * 2 * 60]
    assert ju.audit.evaluate(trained(), result, DATA, NORTH, holdout=rows(60, 2), internals=False).verified
    forged = dataclasses.replace(result, model=result.model.replace(params=trained(1).params))
    assert ju.audit.evaluate(trained(), forged, DATA, NORTH, holdout=rows(60, 2), internals=False).verified is False


def test_the_result_depends_on_neither_the_old_weights_nor_the_rows_that_left_nor_their_presence():
    north = DATA.clients == "north"
    other = ju.Dataset(np.where(north[:, None], -DATA.x, DATA.x), DATA.y, clients=DATA.clients)
    for model, data in [(trained(1), DATA), (trained().trained_on(other), other), (trained(), DATA[~north])]:
        result = ju.unlearn(model, data, NORTH, validation=VALIDATION)
        assert (bits(result.model), result.guarantee.kind) == (bits(without(NORTH).model), "exact")
        assert record_of(result.model).left == ("north",)


def test_a_client_that_is_not_there_must_be_known_and_needs_a_method_that_does_without_its_rows():
    rest = DATA[DATA.clients != "north"]
    with pytest.raises(ju.RequestError, match="clients are not in the data: 'nroth'"):
        ju.unlearn(trained(), DATA, ju.Request.clients(["nroth"]))
    with pytest.raises(ju.InputError, match="not trained on this data"):
        ju.unlearn(trained(), rest, ju.Request.clients(["nroth"]))
    with pytest.raises(ju.UnsupportedError, match="needs the rows of the clients 'north'"):
        ju.unlearn(trained(), rest, NORTH, Pooled(ju.deep.Finetune()))
    with pytest.raises(ju.RequestError, match="has no clients"):
        NORTH.resolve(VALIDATION)


def test_a_client_cannot_leave_rows_that_were_dealt_out_anew(tmp_path):
    ju.save(trained(), tmp_path)
    model, renamed = ju.load(tmp_path, recipe=RECIPE), np.strings.upper(DATA.clients)
    for clients in (renamed, np.roll(DATA.clients, 1), np.where(DATA.clients == "north", "east", DATA.clients)):
        with pytest.raises(ju.InputError, match="the rows of 'north' could stay"):
            ju.unlearn(model, ju.Dataset(DATA.x, DATA.y, clients=clients), NORTH)
    with pytest.raises(ju.InputError, match="could stay"):
        ju.unlearn(model, ju.Dataset(DATA.x, DATA.y, clients=DATA.clients[::-1]), NORTH, Pooled(ju.deep.Finetune()))
    with pytest.raises(ju.InputError, match="could stay"):
        ju.unlearn(with_record(model, holdings=()), ju.Dataset(DATA.x, DATA.y, clients=renamed), NORTH)


def test_a_client_whose_rows_are_gone_leaves_after_a_person_and_no_hash_of_either_stays():
    first = without(ANN)
    result = ju.unlearn(first.model, first.data[first.data.clients != "north"], NORTH, validation=VALIDATION)
    expected = {name: result.data[result.data.clients == name].fingerprint.digest for name in ("east", "south", "west")}
    assert {name: int(digest, 16) for name, digest in record_of(result.model).holdings} == expected


@pytest.mark.parametrize(
    ("change", "rounds"),
    [
        (ANN, 6),
        (ju.Request.classes([2]), 4),
        (ju.Request.corrections([0], y=[1]), 6),
        (ju.Request.features([3]), 6),
        (ju.Request.additions(rows(32, 3, ids=range(200, 232), clients=["new"] * 32, subjects=["x"] * 32)), 6),
    ],
)
def test_every_kind_of_request_is_exact_by_default(change, rounds):
    result = without(change)
    assert (result.status, result.guarantee.kind, result.diagnostics["rounds"]) == ("ok", "exact", rounds)
    assert ju.audit.evaluate(trained(), result, DATA, change, holdout=rows(60, 2), internals=False).verified


def test_it_goes_on_while_accuracy_is_not_back_and_is_then_no_longer_exact():
    slow = barely_moving(-PRETRAINED)
    result = ju.unlearn(trained(), DATA, NORTH, Restart(slow), validation=VALIDATION)
    assert (result.status, result.guarantee.kind, result.diagnostics["rounds"]) == (
        "unchecked",
        "empirical",
        6 + 12 + 30,
    )
    assert bits(result.model) == bits(ju.unlearn(trained(), DATA, NORTH, Retrain(slow)).model)
    # The recipe's own optimiser gets nowhere, and with a class relabelled no run can meet the budget.
    idle, others = (
        dataclasses.replace(RECIPE, optimizer=optax.sgd(1e-5)),
        ju.Request.corrections(DATA.ids[DATA.y == 2][1:], y=[0] * 41),
    )
    result = ju.unlearn(trained(), DATA, others, Restart(idle), validation=VALIDATION)
    assert (result.status, result.diagnostics["runs"]) == ("unchecked", 3)
    assert accuracy(result.model) > accuracy(ju.unlearn(trained(), DATA, others, Retrain(idle)).model)
    for validation in (VALIDATION, None):
        with pytest.raises(ju.ForgettingError, match="more utility"):
            ju.unlearn(trained(), DATA, NORTH, Restart(slow, rounds=4), validation=validation)


def test_ok_takes_validation_rows_of_every_class():
    for validation in (None, VALIDATION[VALIDATION.y > 0]):
        result = ju.unlearn(trained(), DATA, NORTH, validation=validation)
        assert (result.status, bits(result.model)) == ("unchecked", bits(without(NORTH).model))


def test_kept_weights_are_empirical_and_never_ok():
    first, second = (ju.unlearn(trained(at), DATA, NORTH, Restart(keep=0.3), validation=VALIDATION) for at in (0, 1))
    assert (first.status, first.guarantee.kind) == ("unchecked", "empirical")
    assert bits(first.model) != bits(second.model)


def test_a_pretrained_start_stays_and_the_federations_own_weights_are_refused():
    recipe = barely_moving(PRETRAINED)
    result = ju.unlearn(trained(), DATA, NORTH, Restart(recipe), validation=VALIDATION)
    np.testing.assert_allclose(result.model.params["w"], PRETRAINED, atol=1e-2)
    assert (result.status, result.guarantee.kind, result.guarantee.rests_on) == ("ok", "exact", "trainer")
    for method in (Restart, Retrain):
        for old in (trained(), trained(1)):
            with pytest.raises(ju.InputError, match="does not retrain"):
                ju.unlearn(trained(), DATA, NORTH, method(dataclasses.replace(RECIPE, build=lambda key, old=old: old)))


def test_running_statistics_and_pruned_channels_start_afresh():
    old, data = federations.trained(), federations.DATA
    tainted = ju.federated.prune(old, federations.statistics(), [1], ratio=0.2)
    tainted = tainted.replace(state=jax.tree.map(lambda leaf: leaf + 100, old.state))
    results = [
        ju.unlearn(each, data, ju.Request.clients([0]), Restart(rounds=3), throw=False) for each in (old, tainted)
    ]
    assert bits(results[0].model) == bits(results[1].model)
    assert results[1].model.pruned == {}
    assert federations.accuracy(results[1].model, range(4)) > 0.9


def test_the_server_extrapolates_the_means_and_reaches_every_client():
    model = as_federated(ju.Model.from_fn(lambda w, x: w * x, np.float32([0])))
    exchange = short_training(
        Server("abcde", Federation(9), 0), model, [Round(at, 3, 0, "fedavg") for at in range(3)], 2
    )
    ins, sent, asked = next(exchange), [], set()
    with pytest.raises(StopIteration) as end:  # noqa: PT012
        while True:
            sent, asked = [*sent, float(ins.model.params[0])], asked | {*ins.clients}
            ins = exchange.send([Update(name, 1, {"params": np.float32([sent[-1] + 1])}) for name in ins.clients])
    # The means are 1, 2.5 and 4.25.
    assert (sent, float(end.value.value.params[0]), asked) == ([0, 1.5, 3.25], 4.25, set("abcde"))


def test_what_was_forgotten_stays_out_of_later_jobs_after_a_reload(tmp_path):
    result = without(ju.Request.combine([NORTH, ju.Request.classes([2])]))
    result = ju.unlearn(result.model, result.data, ANN, Retrain())
    ju.save(result.model, tmp_path)
    assert "person" not in (tmp_path / "manifest.json").read_text()
    record = record_of(model := ju.load(tmp_path, recipe=RECIPE))
    assert (record.forgotten, record.left, record.erasures) == ((2,), ("north",), (("east", "simulated-1"),))

    def job(data, leaving=Leaving(clients=("west",))):  # noqa: B008
        simulation = Simulation(RECIPE, data, record.federation, 0, None)
        return bits(simulation.run(restarting(Restart(rounds=2), simulation.server, model, leaving, None)).model)

    # As real clients, which still hold their rows.
    held = remaining(DATA, {result.diagnostics["ticket"]: ANN}, ["simulated-1"])
    assert job(held) == job(result.data[result.data.clients != "west"])
    with pytest.raises(ju.RequestError, match="'wets' are not among"):
        job(held, Leaving(clients=("wets",)))


def test_a_simulation_refuses_data_that_may_hold_what_was_forgotten():
    partial = ju.Dataset(DATA.x, DATA.y, clients=DATA.clients, partial=True)
    with pytest.raises(ju.InputError, match="not trained on this data"):
        ju.unlearn(without(ANN).model, DATA, NORTH)
    with pytest.raises(ju.InputError, match="at the clients 'east' are not those"):
        ju.unlearn(without(ANN).model, DATA[DATA.clients != "north"], NORTH)
    with pytest.raises(ju.InputError, match="classes 2, which were forgotten"):
        ju.unlearn(without(ju.Request.classes([2])).model.trained_on(DATA), DATA, NORTH, Retrain())
    for earlier, message in ((ANN, "cannot be checked"), (NORTH, "'north', which have left")):
        with pytest.raises(ju.InputError, match=message):
            ju.unlearn(without(earlier).model, partial, ju.Request.classes([0]), ClassPruning(ratio=0))


def test_a_client_leaves_out_what_its_tickets_name_and_does_not_train_without_them():
    requests = {"a": ANN, "b": ju.Request.rows([0, 9])}
    kept = remaining(DATA, requests, ["a"])
    assert sorted({*DATA.ids} - {*kept.ids}) == [0, 8, 9, 10, 11]
    assert remaining(kept, {"a": ju.Request.combine([])}, ["a"]) is kept
    for bad, message in [
        ({"b": ANN}, "no request with the tickets 'a'"),
        ({"a": ju.Request.subjects(["Person 2"])}, "spelt like"),
        ({"a": ju.Request.subjects(["person 2", "person 99"])}, "1 of the 2 subjects .* are not in"),
        ({"a": ju.Request.rows([999])}, "1 of the 1 ids .* are not in"),
        ({"a": ju.Request.subjects([2])}, "are text"),
        ({"a": ju.Request.corrections([0], y=[1])}, "more than delete"),
    ]:
        with pytest.raises(ju.UnlearningError, match=message) as caught:
            remaining(DATA, bad, ["a"])
        assert "erson" not in str(caught.value)


@pytest.mark.parametrize("bad", [{"share": 1}, {"rounds": 0}, {"keep": 1}, {"clients_per_round": 0}, {"dropout": "x"}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(ju.InputError, match=next(iter(bad))):
        Restart(**bad)
