"""The ServerApps and the ClientApp, on a Grid in this process."""

import dataclasses
import json
import pickle

import jax
import numpy as np
import optax
import pytest
from flwr.app import ConfigRecord, RecordDict

import jaxunlearn as ju
from jaxunlearn.federated import flower
from jaxunlearn.federated.flower import wire
from jaxunlearn.federated.messages import Instruction, Query
from jaxunlearn.federated.model import first_global_model
from jaxunlearn.federated.weights import weights_of
from tests.federated.federations import COLUMNS, TABLE_RECIPE, TABLE_ROWS, table
from tests.federated.flower.parties import (
    DATA,
    NAMES,
    RECIPE,
    Killed,
    LocalGrid,
    assert_close,
    client,
    rows_of,
    simulated,
)

PRUNING, SHORT = ju.federated.ClassPruning(rounds=3), ju.federated.Restart(rounds=3, max_drop=0.9)
KERNEL, PERSON = "params/output/kernel", ju.Request.subjects(["person 1"])


def training(rounds=2, clients=NAMES, **options):
    return flower.Training(RECIPE, clients=clients, rounds=rounds, **{"wait": 0} | options)


def forgetting(*arguments, model=None, **options):
    return flower.Forgetting(model or simulated(), *arguments, **{"clients": NAMES, "wait": 0} | options)


def journal_files(folder):
    return [path for path in folder.glob("server/journal/**/*") if path.is_file()]


def assert_same_bits(model, expected):
    for ours, theirs in zip(jax.tree.leaves(model), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_training_matches_the_simulation(folder):
    model = LocalGrid(folder).run(job := training(10, seed=1), out=folder / "model")
    assert_close(model, simulated())
    assert (model.predict(DATA) == DATA.y).mean() > 0.9
    assert_same_bits(ju.load(folder / "model", recipe=RECIPE), model)
    assert not journal_files(folder)
    with pytest.raises(ju.InputError, match="runs once"):
        LocalGrid(folder).run(job)


UNSEEN = ju.Dataset(DATA.x + np.float32(0.01), DATA.y, ids=DATA.ids + len(DATA))
REQUESTS = {
    "pruning": (ju.Request.classes([2]), {"classes": [2], "method": PRUNING}),
    "validated": (ju.Request.classes([2]), {"classes": [2], "method": PRUNING, "validation": UNSEEN}),
    "class": (ju.Request.classes([2]), {"classes": [2], "method": SHORT}),
    "client": (ju.Request.clients(["c"]), {"leaving": ["c"], "method": None, "validation": UNSEEN}),
    "person": (PERSON, {"erasures": {"a": "t1"}, "method": SHORT}),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_matches_the_simulation(folder, name):
    request, options = REQUESTS[name]
    grid = LocalGrid(folder, a=client("a", erasures={"t1": PERSON} if name == "person" else None))
    outcome = grid.run(forgetting(seed=5, throw=False, **options), out=folder / "model")
    given = {"seed": 5, "throw": False, "validation": options.get("validation")}
    expected = ju.unlearn(simulated(), DATA, request, options["method"], **given)
    assert_close(outcome.model, expected.model)
    assert (outcome.status, outcome.model.pruned) == (expected.status, expected.model.pruned)
    assert ju.load(folder / "model", recipe=RECIPE).guarantee == outcome.guarantee
    assert outcome.guarantee.kind == expected.guarantee.kind
    assert outcome.diagnostics["rounds"] > 0
    for count in ("rounds", "surveys", "bytes", "missing", "refused"):
        assert outcome.diagnostics[count] == expected.diagnostics[count], count
    assert ("c" in dict(grid.sent)) == (name != "client")
    assert "person" not in repr([packet.header for _, packet in grid.sent])
    assert all(not packet.header.get("tickets") for to, packet in grid.sent if to != "a")


def test_a_failed_request_raises_saves_nothing_and_binds_no_later_job(folder):
    grid, idle = LocalGrid(folder), ju.federated.ClassPruning(ratio=0, rounds=0)
    with pytest.raises(ju.ForgettingError, match="missed its target") as caught:
        grid.run(forgetting([2], idle), out=folder / "model")
    assert not (folder / "model").exists()
    assert not journal_files(folder)
    with pytest.raises(ju.ForgettingError, match="earlier request"):
        grid.run(forgetting([1], PRUNING, model=caught.value.result.model))
    assert_close(grid.run(training()), ju.federated.train(RECIPE, DATA, rounds=2))


@pytest.mark.parametrize(
    "job",
    [
        lambda: training(3, clients_per_round=2),
        lambda: forgetting(leaving=["b"], method=SHORT),
        lambda: forgetting([2], PRUNING, throw=False),
    ],
    ids=["training", "restart", "pruning"],
)
def test_a_job_that_is_killed_at_every_step_ends_as_an_unbroken_one(folder, tmp_path, job):
    def grid_in(folder):
        grid = LocalGrid(folder)
        grid.faults["c"] = with_header(rows=-1)  # so that there are refusals to remember
        return grid

    flower.make_keys(tmp_path / "other", NAMES)
    (unbroken := grid_in(tmp_path / "other")).run(expected := job())
    grid, kills = grid_in(folder), 0
    while True:
        grid.pushes, resumed = 1, job()
        try:
            grid.run(resumed)
            break
        except Killed:
            kills += 1
            assert journal_files(folder)
    assert 2 <= kills < 30
    assert_same_bits(*(getattr(each.result, "model", each.result) for each in (resumed, expected)))
    assert (resumed.traffic, resumed.refused) == (expected.traffic, expected.refused)
    assert expected.refused
    assert len(grid.received) == len(unbroken.received), "a finished round was run again"
    assert not journal_files(folder)


def interrupted(folder, job, pushes):
    grid = LocalGrid(folder)
    grid.pushes = pushes
    with pytest.raises(Killed):
        grid.run(job)
    return sorted(journal_files(folder))


def test_a_training_journal_holds_one_model_and_serves_no_other_job(folder):
    files = interrupted(folder, training(5), pushes=3)
    size = sum(values.nbytes for values in weights_of(simulated()).values())
    assert [path.stat().st_size > size for path in files] == [False, False, True]
    assert_close(LocalGrid(folder).run(training(5, seed=3)), ju.federated.train(RECIPE, DATA, rounds=5, seed=3))
    seen = []
    model = LocalGrid(folder).run(training(5, on_round=lambda done, _: seen.append(done)))
    assert_close(model, ju.federated.train(RECIPE, DATA, rounds=5))
    assert seen == [4, 5]


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_a_damaged_journal_is_refused(folder, harm):
    harm(interrupted(folder, training(5), pushes=2)[-1])
    with pytest.raises(ju.StorageError, match="damaged"):
        LocalGrid(folder).run(training(5))


def test_a_later_job_never_trains_on_what_an_earlier_one_forgot(folder):
    """Client a is away during the request. All still hold their rows, and b is still connected."""
    assert interrupted(folder, training(5), pushes=3)
    request = {"leaving": ["b"], "erasures": {"a": "t1"}}
    after = LocalGrid(folder, ["b", "c"]).run(forgetting([2], SHORT, **request)).model
    assert not journal_files(folder), "the unfinished training knew those rows"

    grid = LocalGrid(folder, a=client("a", erasures={"t1": PERSON}))
    left = DATA[(DATA.clients != "b") & (DATA.y != 2) & (DATA.subjects != "person 1")]
    assert_close(grid.run(training()), ju.federated.train(RECIPE, left, rounds=2))
    assert "b" not in dict(grid.sent)
    # Without its ticket, a trains on nothing.
    assert_close(LocalGrid(folder).run(training()), ju.federated.train(RECIPE, left[left.clients == "c"], rounds=2))
    with pytest.raises(ju.RequestError, match="has not forgotten the classes 2"):
        grid.run(forgetting([1], SHORT))
    assert not np.isin(grid.run(forgetting([1], SHORT, model=after)).model.predict(DATA), [1, 2]).any()
    (folder / "server" / "forgotten.json").write_text("{}")
    with pytest.raises(ju.StorageError, match="damaged"):
        grid.run(training())


def test_a_ticket_that_erases_nothing_is_refused_before_any_round(folder):
    with pytest.raises(ju.RequestError, match="not in this client's data"):
        client("a", erasures={"t1": ju.Request.subjects(["persn 1"])})
    grid = LocalGrid(folder, a=client("a", erasures={"t1": PERSON}))
    for name, ticket in [("a", "t2"), ("b", "t1")]:
        with pytest.raises(ju.RequestError, match=f"'{name}' has no request with the tickets '{ticket}'"):
            grid.run(forgetting(erasures={name: ticket}, method=SHORT))
    assert not grid.received
    assert not (folder / "server" / "forgotten.json").exists()


@pytest.mark.parametrize(("connected", "status"), [(["a", "b", "c"], "ok"), (["b", "c"], "unchecked")])
def test_a_ticket_is_ok_only_once_its_client_has_confirmed_it(folder, connected, status):
    grid = LocalGrid(folder, connected, a=client("a", erasures={"t1": PERSON}))
    rows = ju.Dataset(DATA.x + 1e-3, DATA.y)
    method = ju.federated.Restart(rounds=2, max_drop=0.9)
    outcome = grid.run(forgetting(erasures={"a": "t1"}, method=method, validation=rows))
    assert outcome.status == status
    assert ("'a' were away" in outcome.diagnostics.get("note", "")) == (status == "unchecked")


@pytest.mark.parametrize("server_is_killed", [True, False])
def test_rounds_from_before_a_client_mended_its_request_are_not_used(folder, server_is_killed):
    def job():
        return forgetting(erasures={"a": "t1"}, method=SHORT)

    meant = client("a", erasures={"t1": PERSON})
    grid = LocalGrid(folder, a=client("a", erasures={"t1": ju.Request.subjects(["person 2"])}))
    if server_is_killed:
        grid.pushes = 2
        with pytest.raises(Killed):
            grid.run(job())
        grid = LocalGrid(folder, a=meant)
    else:
        grid.faults["c"] = lambda content: grid.apps.update(a=meant.client_app()) or content
    with pytest.raises(ju.SolverError, match="clients 'a' have changed"):
        grid.run(job())
    assert not journal_files(folder)
    outcome = grid.run(job())
    assert_close(outcome.model, ju.unlearn(simulated(), DATA, PERSON, SHORT).model)
    assert (outcome.guarantee.kind, outcome.guarantee.rests_on) == ("exact", "trainer")


def test_a_whole_training_that_clients_missed_is_not_ok_unmeasured(folder):
    def job():
        return forgetting(leaving=["c"], method=ju.federated.Restart(share=0.1))

    assert LocalGrid(folder, ["a"]).run(job()).status == "unchecked"
    assert LocalGrid(folder).run(job()).status == "ok"


def test_clients_go_by_column_name_also_after_a_kill(folder):
    orders = {"a": COLUMNS, "b": COLUMNS[::-1], "c": COLUMNS[1:] + COLUMNS[:1]}
    data = table(COLUMNS, clients=np.resize(NAMES, TABLE_ROWS))
    own = {name: flower.Client(table(orders[name])[data.clients == name], TABLE_RECIPE, name=name) for name in NAMES}
    grid = LocalGrid(folder, **own)
    grid.pushes = 1
    with pytest.raises(Killed):
        grid.run(flower.Training(TABLE_RECIPE, clients=NAMES, rounds=3))
    grid.pushes = 2
    model = grid.run(flower.Training(TABLE_RECIPE, clients=NAMES, rounds=3))
    expected = ju.federated.train(TABLE_RECIPE, data, rounds=3)
    assert_close(model, expected)
    np.testing.assert_array_equal(model.predict(table(orders["b"])), expected.predict(data))


def with_packet(change):
    return lambda content: wire.to_content(change(wire.from_content(content)))


def with_header(**fields):
    return with_packet(lambda packet: packet._replace(header=packet.header | fields))


def with_kernel(change):
    def fault(packet):
        update = wire.decode_reply(packet)
        weights = {**update.weights, KERNEL: change(update.weights[KERNEL])}
        return wire.encode_reply(dataclasses.replace(update, weights=weights))

    return with_packet(fault)


def as_statistics(_):
    return wire.encode_reply(ju.federated.client_statistics(first_global_model(RECIPE, 0), rows_of("c")))


def as_pickle(packet):
    return wire.Packet(packet.header | {"arrays": [[KERNEL, "|O", [1]]]}, pickle.dumps([1.0]))


FAULTS = [
    (with_kernel(lambda kernel: kernel[1:]), f"has '{KERNEL}' in the shape (7, 4), not (8, 4)"),
    (with_kernel(lambda kernel: np.where(kernel == kernel.max(), np.nan, kernel)), f"infinity in '{KERNEL}'"),
    (with_packet(lambda packet: packet._replace(data=packet.data[:-1])), "cannot be read"),
    (with_packet(lambda packet: packet._replace(data=packet.data + b"0")), "cannot be read"),
    (lambda content: RecordDict({"header": ConfigRecord({"json": "{"})}), "cannot be read"),
    (lambda content: RecordDict(), "cannot be read"),
    (with_packet(as_pickle), "cannot be read"),
    (with_header(version=1), "format 1"),
    (with_header(client="a"), "is signed 'a'"),
    (with_header(rows=-1), "claims -1.0 rows"),
    (with_packet(as_statistics), "is of kind Statistics, not Update"),
]


def test_a_bad_reply_is_refused_by_name_and_the_others_go_on(folder):
    grid, expected = LocalGrid(folder, ["a", "c"]), ju.federated.train(RECIPE, rows_of("a"), rounds=1)
    for grid.faults["c"], message in FAULTS:
        assert_close(grid.run(job := training(1, ["a", "c"])), expected)
        (reason,) = job.refused
        assert "client 'c'" in reason
        assert message in reason
        assert job.traffic["missing"] == 0
    with pytest.raises(ju.SolverError, match="Every update of round 1 was refused"):
        grid.run(training(1, ["c"]))
    assert not journal_files(folder)


def test_a_name_belongs_to_its_key(folder):
    """Every node was registered with Flower as "a". That of b runs a's client, and c has been taken off the list."""
    listing = folder / "server" / "clients.txt"
    listing.write_text("".join(listing.read_text().splitlines(keepends=True)[:2]))
    grid = LocalGrid(folder, b=client("a"), c=client("a"))
    assert_close(grid.run(training(2, ["a", "b"])), ju.federated.train(RECIPE, rows_of("a"), rounds=2))
    assert "c" not in dict(grid.sent)
    with pytest.raises(ju.InputError, match="'c' have no key"):
        grid.run(training())


def test_a_slow_client_is_a_drop_out_even_if_flower_blocks_on_its_reply(folder):
    grid = LocalGrid(folder, ["a", "b"])
    grid.frozen = ["a"]
    try:
        model = grid.run(job := training(1, ["a", "b"]), timeout=2)
    finally:
        grid.thaw.set()
    assert_close(model, ju.federated.train(RECIPE, rows_of("b"), rounds=1))
    assert (job.traffic["missing"], job.refused) == (1, ())


def test_a_job_that_loses_every_client_stops_and_resumes(folder):
    grid = LocalGrid(folder)
    with pytest.raises(ju.SolverError, match="No client is connected"):
        grid.run(training(3, on_round=lambda *_: grid.apps.clear()))
    assert_close((again := LocalGrid(folder)).run(training(3)), ju.federated.train(RECIPE, DATA, rounds=3))
    assert len(again.received) == 2 * len(NAMES)


def test_a_clients_error_stays_with_it(folder, caplog):
    class Broken(flower.Client):
        def _answer(self, kind, packet):
            raise ValueError("person 7")

    grid = LocalGrid(folder, ["a", "b"], b=client("b", Broken))
    errors, pull = [], grid.pull_messages
    grid.pull_messages = lambda ids: errors.extend(found := pull(ids)) or found
    grid.run(job := training(1, ["a", "b"]))
    assert [each.error.reason for each in errors if each.has_error()] == ["See the client's log."]
    assert job.traffic["missing"] == 1
    assert "person 7" in caplog.text


def test_clients_send_only_weights_and_class_statistics(folder):
    """Every byte of every reply is accounted for, without the decoder's help."""
    (grid := LocalGrid(folder)).run(forgetting([2], PRUNING, throw=False))
    weights = {path: list(values.shape) for path, values in weights_of(simulated()).items()}
    counts = {"rows": [4], "correct": [4]}
    allowed = {"Update": [weights], "Statistics": [counts, counts | {"activations/layers/0/conv/kernel": [4, 8]}]}
    forms = set()
    for name, content in grid.received:
        assert {key: list(record) for key, record in content.items()} == {"header": ["json"], "arrays": ["bytes"]}
        header = json.loads(content["header"]["json"])
        kind, listing = header.pop("kind"), header.pop("arrays")
        forms.add((kind, allowed[kind].index({path: shape for path, _, shape in listing})))
        size = sum(np.dtype(dtype).itemsize * np.prod(shape) for _, dtype, shape in listing)
        assert len(content["arrays"]["bytes"].data) == size
        rest = {"rows": 0.75 * len(rows_of(name))} if kind == "Update" else {"inputs": ["float32", 6, 6, 1]}
        assert header == {"version": 2, "client": name, **rest}
    assert len(forms) == 3


def test_a_client_gets_integer_buffers_and_revoked_columns():
    def build(key):
        model = ju.Model.from_fn(np.dot, jax.random.normal(key, (9, 2)))
        return model.replace(state={"order": jax.random.permutation(key, 9)})

    recipe = dataclasses.replace(RECIPE, build=build)
    sent, like = first_global_model(recipe, 1), first_global_model(recipe, 0)
    sent = sent.replace(history=sent.history._replace(revoked=(4,)))
    assert not np.array_equal(sent.state["order"], like.state["order"])
    packet = wire.from_content(wire.encode_instruction(Instruction(sent, ("a",), Query(without=(1,))))["a"])
    model, task = wire.decode_instruction(packet, like)
    assert_close(model, sent)
    assert (model.revoked, task) == ((4,), Query(without=(1,)))
    with pytest.raises(ju.InputError, match="not the one that this client's recipe builds"):
        wire.decode_instruction(packet, first_global_model(RECIPE, 0))


@pytest.mark.parametrize("form", [lambda a, b: {"user": a, "item": b}, lambda a, b: (a, b)], ids=["dict", "tuple"])
def test_the_form_of_several_inputs_crosses_the_wire(form):
    inputs = form(np.zeros(0, np.int32), np.zeros((0, 3), np.float32))
    sent = wire.to_content(wire.encode_reply(ju.federated.Statistics("a", np.ones(2), np.ones(2), {}, inputs)))
    assert repr(wire.decode_reply(wire.from_content(sent)).inputs) == repr(jax.tree.map(np.asarray, inputs))


def test_bad_settings_are_named(folder):
    odd = [(3, "must list"), ("ab", "must list"), ([], "must list"), ([1, "1"], "repeats '1'"), (range(1001), "limit")]
    for clients, reason in odd:
        with pytest.raises(ju.InputError, match=reason):
            training(clients=clients)
    for options, reason in [
        *(({"classes": classes}, "integer labels") for classes in (["cat"], [-1], [])),
        ({"leaving": "ab"}, "must list"),
        ({"erasures": {"a": PERSON}}, "tickets"),
        ({"leaving": ["a"], "method": PRUNING}, "whole classes"),
        ({"classes": [1], "method": ju.federated.Restart(dropout=0.1)}, "their own recipes"),
        ({"classes": [1], "method": ju.federated.ClassPruning(optimizer=optax.sgd(0.1))}, "cannot be sent"),
        ({"classes": [1], "method": ju.federated.Retrain()}, "not Retrain"),
        ({"classes": [1], "model": jax.jit(lambda model: model)(simulated())}, "through jit"),
        ({"classes": [1], "model": RECIPE.build(jax.random.key(0))}, "does not know its recipe"),
        ({"leaving": ["B"]}, "'B' are not among"),
        *(({"classes": [4], "method": method}, "the model's classes") for method in (None, PRUNING)),
    ]:
        with pytest.raises(ju.UnlearningError, match=reason):
            LocalGrid(folder).run(forgetting(**options))
    assert not (folder / "server" / "forgotten.json").exists()
    with pytest.raises(ju.InputError, match="tickets to requests"):
        client("a", erasures=[PERSON])
    with pytest.raises(ju.SolverError, match="has not finished"):
        _ = training().result
