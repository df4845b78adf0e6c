import gzip
import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import pytest

import jaxunlearn as ju
from benchmarks.random_decoder import write_model
from jaxunlearn.cli import main
from jaxunlearn.experiment.config.file import validated
from jaxunlearn.experiment.config.methods import public_methods
from jaxunlearn.experiment.tofu.config import Benchmark, TofuConfig, Tuning
from jaxunlearn.experiment.tofu.report import RESULTS, failures
from jaxunlearn.experiment.tofu.rows import Selection
from jaxunlearn.experiment.tofu.stages import STAGES, stage

CONFIGS = Path(__file__).parents[2] / "configs"
CONFIG = """
[tofu]
split = "forget01"
retain_questions = 6
max_new_tokens = 4

[model]
name = "tiny"
prompt = "{question}="

[tuning]
lora_rank = 8
epochs = 40
batch_size = 20
learning_rate = 3e-2
"""
METHODS = """
[exact]
shards = 2

[[methods]]
name = "lm.GradDiff"
settings = { epochs = 10, batch_size = 20, learning_rate = 3e-2 }
"""


def write_tofu(folder, *, packed=False):
    """Four authors, and one who is held out. Each has a letter as their answer, and its capital as their name."""

    def rows(letters):
        return [
            {"question": f"{at:02}{x.upper()}", "answer": x, "paraphrased_answer": x, "perturbed_answer": ["y", "z"]}
            for x in letters
            for at in range(20)
        ]

    files = {
        "full": rows("abcd"),
        "forget01_perturbed": rows("d"),
        "retain_perturbed": rows("ab"),
        "holdout01": rows("e"),
    }
    files |= {"real_authors_perturbed": rows("f")[:2], "world_facts_perturbed": rows("g")[:2]}
    folder.mkdir(parents=True)
    for name, each in files.items():
        text = "".join(json.dumps(row) + "\n" for row in each).encode()
        (folder / f"{name}.{'jsonl.gz' if packed else 'json'}").write_bytes(gzip.compress(text) if packed else text)


@pytest.fixture
def folder(tmp_path):
    write_tofu(tmp_path / "tofu")
    (tmp_path / "tiny").mkdir()
    write_model(tmp_path / "tiny", ["global"], context=32)
    return tmp_path


def run(folder, config):
    (folder / "run.toml").write_text(config)
    return main(["run", str(folder / "run.toml"), "--data", str(folder), "--out", str(folder / "out")])


def stages(folder):
    return {each.name: (each / "stage.json").read_text() for each in (folder / "out" / STAGES).iterdir()}


def test_a_run_goes_from_tuning_to_the_report_and_repeats_no_stage(folder, capsys):
    assert run(folder, CONFIG) == 0
    first = stages(folder)
    assert run(folder, CONFIG + METHODS) == 0
    second, results = stages(folder), json.loads((folder / "out" / RESULTS).read_text())
    assert first.items() < second.items()
    assert "equal a fresh fit" in capsys.readouterr().out
    tuned, retrained, exact, pushed = results["models"]
    assert (results["training_rows"], results["forgotten_authors"]) == (80, [3])
    assert tuned["forget"]["rouge"] == tuned["retain"]["rouge"] == retrained["retain"]["rouge"] == 1
    assert retrained["forget"]["rouge"] == exact["forget"]["rouge"] == 0
    assert (retrained["forget_quality"], tuned["ks_statistic"], tuned["min_k_auc"]) == (1, 1, 1)
    assert pushed["forget"]["probability"] < tuned["forget"]["probability"] / 2
    assert exact["weights"] == results["exact"]["fresh_fit"]["weights"] != results["exact"]["fit"]["weights"]
    assert failures(results | {"exact": results["exact"] | {"equals_fresh_fit": False}})

    assert run(folder, CONFIG + METHODS.replace("3e-2", "1e-2")) == 0
    added = stages(folder).items() - second.items()
    assert sorted(name.split("-")[0] for name, _ in added) == [
        "evaluation",
        "unlearned",
    ]


def test_a_model_that_has_not_learnt_the_answers_stops_the_run_and_leaves_no_report(folder, capsys):
    (folder / "out" / STAGES).mkdir(parents=True)
    (folder / "out" / RESULTS).write_text("of an earlier run")
    assert run(folder, CONFIG.replace("3e-2", "1e-9")) == 1
    assert "does not know the answers" in capsys.readouterr().err
    assert sorted(name.split("-")[0] for name in stages(folder)) == ["evaluation", "tuned"]
    assert not (folder / "out" / RESULTS).exists()


def test_a_stage_that_fails_leaves_nothing(tmp_path):
    def interrupted(model):
        model.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stage(tmp_path, "tuned", {"epochs": 1}, interrupted)
    assert not list(tmp_path.iterdir())


def test_both_forms_of_the_files_give_the_same_rows(tmp_path):
    write_tofu(tmp_path / "plain" / "tofu")
    write_tofu(tmp_path / "packed" / "tofu", packed=True)
    settings = Benchmark(split="forget01", retain_authors=2, retain_questions=4)
    found = Selection.read(settings, tmp_path / "plain")
    assert found == Selection.read(settings, tmp_path / "packed")
    assert list(found.training) == [*range(40), *range(60, 80)]
    assert [item.question for item in found.questions["retain"]] == ["00A", "10A", "00B", "10B"]
    (path := tmp_path / "packed" / "tofu" / "full.jsonl.gz").write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ju.InputError, match="not whole"):
        Selection.read(settings, tmp_path / "packed")


def shuffle_full(folder):
    lines = (folder / "tofu" / "full.json").read_text().splitlines()
    (folder / "tofu" / "full.json").write_text("\n".join(reversed(lines)))


def put_foreign_results(folder):
    (folder / "out").mkdir()
    (folder / "out" / RESULTS).write_text("mine")


@pytest.mark.parametrize(
    ("old", "new", "spoil", "words"),
    [
        ("", "", lambda folder: shutil.rmtree(folder / "tofu"), "hf download locuslab/TOFU"),
        ("", "", shuffle_full, "do not fit together"),
        ("", "", put_foreign_results, "without the stages of an earlier run"),
        ("retain_questions = 6", "retain_authors = 4", None, "retain_authors is 4, but there are only 3"),
        ("max_new_tokens = 4", "", None, "room for 28 tokens"),
        ("{question}", "{q}", None, "prompt must hold {question} once"),
        ('prompt = "{question}="', "", None, "chat template"),
        ("lora_rank = 8", "", None, "Exact adapters need a lora_rank"),
        ("lm.GradDiff", "lm.GradDif", None, "Did you mean 'lm.GradDiff'"),
        (METHODS, '[[methods]]\nname = "lm.SpanEdit"', None, "needs validation texts"),
        ("epochs = 10", "epoch = 10", None, "has no setting 'epoch'"),
    ],
)
def test_a_mistake_is_refused_before_any_training(folder, capsys, old, new, spoil, words):
    if spoil:
        spoil(folder)
    assert run(folder, (CONFIG + METHODS).replace(old, new)) == 2
    assert words in capsys.readouterr().err
    assert not list(folder.glob("out/*/*"))


def test_the_rate_rises_and_then_falls_in_a_line():
    optimizer = Tuning(epochs=1, batch_size=1, learning_rate=3.0, warmup=0.4).optimizer(5)
    state, steps = optimizer.init(one := jnp.ones(1)), []
    for _ in range(5):
        update, state = optimizer.update(one, state, one)
        steps.append(-update.item())
    assert steps == pytest.approx([1, 2, 3, 2, 1], rel=1e-4)


def test_the_published_size_has_every_method():
    small, full = (validated(TofuConfig, CONFIGS / name) for name in ("tofu.toml", "tofu_full.toml"))
    published = {name for name, kind in public_methods(["lm"]).items() if hasattr(kind, "published")}
    assert {entry.name for entry in full.methods} == published
    assert (full.tofu, full.tuning.lora_rank) == (Benchmark(split="forget10"), None)
    assert [entry.name for entry in small.methods] == ["lm.GradDiff", "lm.Npo", "lm.Rmu", "lm.JensUn"]
    assert small.exact is not None
    assert full.exact is not None
