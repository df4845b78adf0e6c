import json

import jax
import pytest

import jaxunlearn as ju
from jaxunlearn.experiment import timing
from jaxunlearn.experiment.results.environment import environment


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    return now


def test_callables_take_turns_and_the_first_call_is_kept_apart(clock):
    order = []

    def costing(name, seconds):
        def call(index):
            order.append(f"{name}{index}")
            clock[0] += seconds[index]
            return name, index

        return call

    timings = timing.measure({"a": costing("a", [100, 9, 1, 2]), "b": costing("b", [50, 4, 5, 6])}, repeats=3)
    assert order == ["a0", "b0", "a1", "b1", "a2", "b2", "a3", "b3"]
    assert timings["a"].as_json() == {"first": 100, "median": 2, "spread": [1, 9], "samples": [9, 1, 2]}
    assert (timings["b"].median, timings["b"].value) == (5, ("b", 0))


def test_the_clock_runs_until_the_device_has_finished(clock):
    class Pending:
        def block_until_ready(self):
            clock[0] += 7

    assert timing.timed(lambda: {"weights": Pending()})[0] == 7


def test_with_no_repeats_the_one_call_stands_and_there_is_no_median(clock):
    def call(index):
        clock[0] += 3

    only = timing.measure({"a": call}, repeats=0)["a"]
    assert (only.typical, only.as_json()) == (3, {"first": 3, "median": None, "spread": None, "samples": []})
    with pytest.raises(ju.InputError, match="repeats"):
        timing.measure({}, repeats=-1)


def test_the_environment_is_json_with_the_running_versions():
    found = json.loads(json.dumps(environment("pytest")))
    assert (found["versions"]["jax"], found["versions"]["pytest"]) == (jax.__version__, pytest.__version__)
    assert len(found["hardware"]["devices"]) == jax.device_count()
