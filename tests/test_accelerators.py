"""An accelerator's branches, run on a CPU, and placement on virtual devices."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxunlearn as ju
from benchmarks.random_decoder import write_model
from jaxunlearn.core.models.losses import cross_entropy
from jaxunlearn.curvature import cg, lissa
from jaxunlearn.curvature.convex.rows.device import in_float64
from jaxunlearn.lm.inference.generation import most_rows
from jaxunlearn.nets import attention
from jaxunlearn.sisa import verification
from tests.backends import pretending


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("lm"), ["global", "local"], context=64)


def test_cross_entropy_without_a_gather():
    logits, labels = np.float32([[1, 2, -np.inf], [0, 3, 1], [0, 0, 0]]), np.array([1, 2, 3])
    with pretending("gpu"):
        losses = cross_entropy(logits, labels)
        gradient = jax.grad(lambda z: cross_entropy(z, labels[:2]).sum())(logits[:2])
    chances = scipy.special.softmax(logits[:2], 1)
    np.testing.assert_allclose(losses, [-np.log(chances[0, 1]), -np.log(chances[1, 2]), np.nan], rtol=1e-5)
    np.testing.assert_allclose(gradient, chances - np.eye(3)[labels[:2]], atol=1e-6)


def test_the_lstm_without_a_gather():
    model, x = ju.nets.lstm(5, key=jax.random.key(0), embedding=3, widths=(2,)), np.array([[0, 4], [5, 1], [2, -1]])
    run = jax.jit(lambda model: model.apply(model.params, model.state, x)[0])
    with pretending("gpu"):
        outputs = run(model)
    np.testing.assert_allclose(outputs, run(model), atol=1e-6)
    assert np.isnan(outputs).all(1).tolist() == [False, True, True]


@pytest.mark.parametrize("solve", [cg, lissa])
def test_a_solver_multiplies_in_full_unless_told_otherwise(solve):
    def text():
        return str(jax.make_jaxpr(lambda b: solve(lambda v: np.eye(2) @ v, b, damping=0.0).value)(np.ones(2)))

    with pretending("gpu"):
        assert "precision=(Precision.HIGHEST" in text()
        with jax.default_matmul_precision("high"):
            assert "precision=(Precision.HIGH," in text()


@pytest.mark.parametrize("solve", [cg, lissa])
def test_the_default_tolerance_can_be_met_in_bfloat16(solve):
    entries, b = jnp.asarray(np.random.default_rng(0).uniform(1, 4, (2, 50)), jnp.bfloat16)
    solution = solve(lambda v: entries * v, b, damping=0.0)
    assert solution.converged
    np.testing.assert_allclose(np.float32(solution.value), np.float32(b) / np.float32(entries), rtol=0.05)


def test_generation_reads_the_whole_cache_to_the_same_effect(folder):
    model, prompts = ju.lm.load(folder), ["The rain fell all day long.", "A"]
    with pretending("gpu"):
        written = model.generate(prompts, max_new_tokens=24, temperature=1.0)
    assert written == model.generate(prompts, max_new_tokens=24, temperature=1.0)


def test_a_cache_may_take_a_quarter_of_the_device(folder):
    model, device = ju.lm.load(folder), SimpleNamespace(memory_stats=lambda: {"bytes_limit": 2**36})
    on_cpu = most_rows(model, 64)
    with mock.patch.object(jax, "local_devices", return_value=[device]):
        assert most_rows(model, 64) == 8 * on_cpu


@pytest.mark.parametrize(
    ("dtype", "window", "capability", "fused"),
    [
        ("bfloat16", None, "9.0", 1),
        ("bfloat16", 16, "9.0", 0),
        ("bfloat16", None, "7.5", 0),
        ("float32", None, "9.0", 0),
    ],
)
def test_fused_attention_is_asked_for_the_same_values(dtype, window, capability, fused):
    """JAX's own kernel stands in for cuDNN's."""
    rng = np.random.default_rng(0)
    queries = jnp.asarray(rng.normal(size=(1, 64, 2, 3, 8)) / 3, dtype)
    keys, values = jnp.asarray(rng.normal(size=(2, 1, 64, 2, 8)), dtype)
    run, plain = jax.jit(lambda: attention.causal(queries, keys, values, window)), jax.nn.dot_product_attention
    kernel = mock.Mock(side_effect=lambda *arrays, implementation, **options: plain(*arrays, **options))
    device = SimpleNamespace(device_kind="NVIDIA H100", compute_capability=capability)
    with pretending("gpu"), mock.patch.object(jax.nn, "dot_product_attention", kernel):
        with mock.patch.object(jax, "devices", return_value=[device]):
            traced = run.trace()
        assert kernel.call_count == fused
        if not fused:
            return
        found = traced.lower().compile()()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(np.float32(a), np.float32(b), atol=0.03), found, run())


def test_beside_a_tpu_float64_goes_to_the_host():
    device = in_float64(lambda: jax.default_device.value)
    with pretending("tpu"):
        assert device().platform == "cpu"
    assert device() is None


def test_an_ensemble_records_the_libraries_of_a_gpu(monkeypatch):
    device = SimpleNamespace(platform="gpu", device_kind="H100", client=SimpleNamespace(platform_version="cuda 13000"))
    installed = [SimpleNamespace(name=name, version="9.1") for name in ("nvidia_cudnn_cu13", "pandas")]
    verification.software()
    monkeypatch.setattr(verification, "stack_mesh", lambda mesh: SimpleNamespace(local_devices=[device]))
    monkeypatch.setattr(verification, "from_all", lambda mesh, text: [text])
    monkeypatch.setattr(verification.metadata, "distributions", lambda: installed)
    assert "jaxlib" in (found := verification.setup(None))
    assert found.endswith("cuda 13000 nvidia_cudnn_cu13 9.1")


ON_TWO_DEVICES = """
import sys
from pathlib import Path
import jax, numpy as np, optax
import jaxunlearn as ju
from jaxunlearn.cli import cache, main

meshes = None, jax.make_mesh((2,), ("a",))
whole, split = (ju.lm.load(sys.argv[1], mesh=mesh) for mesh in meshes)
table = split.params["embedding"]
assert [2 * shard.data.size for shard in table.addressable_shards] == [table.size] * 2
jax.tree.map(np.testing.assert_array_equal, whole.params, split.params)

def stepped(model, mesh):
    written = [1, *model.generate(np.array([[1]]), max_new_tokens=15, plain=True)[0].tolist()]
    data = ju.lm.dataset(model, [written, list(range(16))])
    method = ju.lm.GradDiff(steps=2, stop="never", optimizer=optax.sgd(0.1), max_perplexity_increase=None)
    return ju.unlearn(model, data, ju.Request.rows([0]), method, mesh=mesh, throw=False).model.params

one, two = map(stepped, (whole, split), meshes)
assert np.abs(one["embedding"] - whole.params["embedding"]).max() > 1e-3
jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), one, two)

def watched(model, *arguments, unlearn=ju.unlearn, **options):
    assert len(model.params["embedding"].devices()) == options["mesh"].size == 2
    return unlearn(model, *arguments, **options)

ju.unlearn, cache.use_compilation_cache = watched, lambda: None
Path("forget.txt").write_text("Quill lives at 4 Elm Road.")
Path("unseen.txt").write_text("The rain fell all day long.")
main([
    "lm", "forget", sys.argv[1], "--forget", "forget.txt", "--validation", "unseen.txt", "--out", "out",
    "--method", "gradient-ascent", "--steps", "1", "--thresholds", "0", "0",
])
"""


def test_a_language_model_is_split_as_it_is_read_and_by_the_command(folder, tmp_path):
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    subprocess.run([sys.executable, "-c", ON_TWO_DEVICES, folder], cwd=tmp_path, env=settings, check=True)
    assert (tmp_path / "out/report.json").exists()
