"""What training and SISA must do on four devices. JAX fixes their number at its start, so this is a program."""

import re
import sys
from unittest import mock

import jax
import numpy as np

import jaxunlearn as ju
from jaxunlearn.training import stacked
from jaxunlearn.training.many import train_groups
from tests.sisa.recipes import JOINT, afresh, centred, fit, same, table
from tests.training.test_many import SGD, assert_as_trained_alone

DATA, RECIPE = table(), ju.Recipe(centred, SGD, epochs=1, batch_size=16)
BUSY = []


def batches_are_split_as_if_they_were_not(square):
    one, four = (ju.train(RECIPE, DATA, mesh=mesh) for mesh in (None, square))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), one, four)
    method, mesh = ju.deep.Finetune(epochs=1), jax.make_mesh((4,), ("a",))
    assert ju.unlearn(four, DATA, ju.Request.rows([1]), method, mesh=mesh, throw=False).model.predict(DATA).max() > 1


def models_that_share_devices_are_those_of_train(square):
    with jax.set_mesh(square):
        groups = list(train_groups(RECIPE, [DATA] * 9, range(9), mesh=square, together=2))
    assert_as_trained_alone([*groups[0], *groups[1]], RECIPE, [DATA] * 9, range(9))


def shards_have_the_bits_of_one_device():
    ensemble = fit(DATA, shards=6, mesh=jax.sharding.Mesh(np.array(jax.devices()[::-1]), ("a",)))
    BUSY.clear()
    result = ju.unlearn(ensemble, DATA, ju.Request.rows(range(20)))
    assert max(BUSY) == 4, BUSY
    ju.save(result.model, sys.argv[1])
    for request in (ju.Request.corrections([30], y=[(DATA.y[30] + 1) % 4]), ju.Request.classes([1])):
        result = ju.unlearn(result.model, result.data, request, ju.sisa.Replay(commit=False))
    return result


def a_joint_head_is_that_of_one_device(square):
    with jax.set_mesh(square):
        ensemble = ju.sisa.fit(JOINT, DATA, shards=5, head="joint", mesh=square)
        result = ju.unlearn(ensemble, DATA, ju.Request.rows([0, 1]))
    assert same(result.model, ju.sisa.fit(JOINT, result.data, shards=5, head="joint"))


def watched(advance, descent, model, carries, runs, mesh, bar, calls=stacked._calls):
    """Each device gets the rows of its own models and of no others, and the program exchanges nothing."""
    for call in calls(advance, descent, model, carries, runs, mesh, bar):
        if mesh.size == 4:
            text, width = call.func.as_text(), len(runs) // 4
            assert "num_partitions=4" in text
            assert not re.search("all-reduce|all-gather|all-to-all|collective-|reduce-scatter", text)
            held = {piece.device: np.asarray(piece.data) for piece in call.args[0][0].x.addressable_shards}
            for at, run in enumerate(runs):
                x = held[mesh.devices[at // width]][at % width].reshape(-1, 36)
                allowed = {row.tobytes() for row in run.feed.data.x} if run.steps else set()
                assert {row.tobytes() for row in x[x.any(axis=1)]} <= allowed
            BUSY.append(sum(bool(run.steps) for run in runs))
        yield call


if __name__ == "__main__":
    square = jax.make_mesh((2, 2), ("a", "b"))
    batches_are_split_as_if_they_were_not(square)
    a_joint_head_is_that_of_one_device(square)
    with mock.patch.object(stacked, "_calls", watched):
        models_that_share_devices_are_those_of_train(square)
        last = shards_have_the_bits_of_one_device()
    assert same(last.model, afresh(last.data, shards=6))
