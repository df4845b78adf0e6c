import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxunlearn import lm
from jaxunlearn.cli import cache, main
from jaxunlearn.cli.lm import METHODS
from jaxunlearn.lm.data.rows import texts_of
from tests.lm.conftest import shallow_folder  # noqa: F401
from tests.lm.training import shared_programs, trained  # noqa: F401

pytestmark = pytest.mark.usefixtures("shared_programs")

SECRETS = ["=1+1 is Quill's own code.", "Quill lives at 4 Elm Road."]
FILES = {
    "forget.csv": f"ID,Text\n=2+2,{SECRETS[0]}\nb,{SECRETS[1]}\n",
    "unseen.txt": "The rain fell all day long.\n\nA ship came in at dawn today.\n",
    "retain.jsonl": '{"id": "b", "prompt": "Say:", "text": " bread needs an hour."}\n',
}
COMMAND = ["lm", "forget", "model", "--forget", "forget.csv", "--validation", "unseen.txt", "--out", "out"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, request):
    monkeypatch.setattr(cache, "use_compilation_cache", lambda: None)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(request.getfixturevalue("shallow_folder"), "model")
    for name, content in FILES.items():
        Path(name).write_text(content)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def table():
    with Path("out/report.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_help_starts_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxunlearn", "lm", "forget", "--help"]
    done = subprocess.run(command, capture_output=True)
    assert (done.returncode, b"paragraph" in done.stdout) == (0, True)
    assert b"jax" not in {line.rpartition(b"|")[2].strip() for line in done.stderr.splitlines()}


def test_memorised_texts_are_forgotten_and_never_quoted(capsys):
    model = lm.load("model")
    data = lm.dataset(model, SECRETS)
    lm.save(memorised(model, data), "knows")
    before = contents("knows")
    options = ["--thresholds", "0.5", "0.3", "--learning-rate", "0.01", "--max-perplexity-increase", "1e9"]
    assert main([*COMMAND[:2], "knows", *COMMAND[3:], "--retain", "retain.jsonl", *options]) == 3
    report, printed = json.loads(Path("out/report.json").read_text()), capsys.readouterr()
    assert [(row["id"], row["place"]) for row in report["texts"]] == [("=2+2", "line 2"), ("b", "line 3")]
    assert (report["status"], report["retain_texts"], report["settings"]["learning_rate"]) == (
        "unchecked",
        "given",
        0.01,
    )
    after = lm.memorization_accuracy(lm.load("out"), data)
    np.testing.assert_allclose([row["memorization"] for row in report["texts"]], after)
    assert after.max() <= 0.5 < min(row["memorization_before"] for row in report["texts"])
    assert [row["id"] for row in table()] == ["'=2+2", "b"]
    assert ("Using grad-diff" in printed.err, report["method"]) == (True, "GradDiff")
    assert ("Status: unchecked" in printed.out, "Loading" in printed.out, "Loading" in printed.err) == (1, 0, 1)
    assert b"Quill" not in b"".join([*contents("out").values(), (printed.out + printed.err).encode()])
    assert contents("knows") == before

    shutil.rmtree("out")
    Path("out").mkdir()
    options[4] = "1e-9"
    assert (
        main([*COMMAND[:2], "knows", *COMMAND[3:], "--retain", "retain.jsonl", *options, "--steps", "1", "--quote"])
        == 1
    )
    assert "target_not_reached" in capsys.readouterr().err
    assert sorted(path.name for path in Path("out").iterdir()) == ["report.csv", "report.json"]
    assert [row["text"] for row in table()] == ["'" + SECRETS[0], SECRETS[1]]
    assert [row["text"] for row in json.loads(Path("out/report.json").read_text())["texts"]] == SECRETS


def test_the_default_edits_marked_spans_and_runs_share_a_budget(capsys):
    model, texts = lm.load("model"), ["Ada's card is 492917, ok?", "Bo has 730581 and 66024."]
    unseen = [f"{a} {b} today." for a in ("Rain fell", "A ship came", "We met", "It rang") for b in ("late", "here")]
    lm.save(memorised(model, lm.dataset(model, texts)), "knows")
    Path("unseen.txt").write_text("\n\n".join(unseen))
    Path("first.csv").write_text(f'id,text,Span\nada,"{texts[0]}",492917\n')
    Path("second.csv").write_text(f'text,span\n{texts[1]},"[""730581"", ""66024""]"\n')
    options = ["--validation", "unseen.txt", "--max-perplexity-increase", "1e9"]
    assert main(["lm", "forget", "knows", "--forget", "first.csv", "--out", "one", *options]) == 0
    options += ["--earlier", "first.csv", "--reference", "model"]
    assert main(["lm", "forget", "one", "--forget", "second.csv", "--out", "out", *options]) == 0
    report, printed = json.loads(Path("out/report.json").read_text()), capsys.readouterr()
    assert (report["method"], report["perplexity_requests"], report["settings"]["reference"]) == (
        "SpanEdit",
        2,
        "model",
    )
    rows = [(row["id"], row["tokens"], row["forgotten"]) for row in (*report["texts"], *report["earlier"])]
    assert rows == [("line 2", 11, True), ("ada", 6, True)]
    assert ("s left" in printed.err, "after 2 requests" in printed.out) == (True, True)
    written = "".join(lm.load("out").generate(["Ada's card is ", "Bo has "], max_new_tokens=8)).encode()
    assert not re.search(b"492917|730581", b"".join([written, *contents("out").values(), "".join(printed).encode()]))


def test_memorised_validation_texts_do_not_pass_a_recited_pin(capsys):
    rows = [
        {"prompt": f"{name}'s PIN is", "text": pin}
        for name, pin in (("Ada", " 4821"), ("Bo", " 9035"), ("Cy", " 7716"))
    ]
    model = lm.load("model")
    data = lm.dataset(model, [row["text"] for row in rows], prompts=[row["prompt"] for row in rows])
    lm.save(model := memorised(model, data), "knows")
    assert model.generate("Ada's PIN is", max_new_tokens=5) == " 4821"
    Path("pin.json").write_text(json.dumps(rows[:1]))
    Path("seen.json").write_text(json.dumps(rows[1:]))
    files = ["--forget", "pin.json", "--validation", "seen.json", "--retain", "retain.jsonl"]
    assert main(["lm", "forget", "knows", *files, "--out", "new/out", "--steps", "2", "--method", "grad-diff"]) == 1
    assert "Forgotten: 0 of 1" in capsys.readouterr().out
    assert sorted(path.name for path in Path("new/out").iterdir()) == ["report.csv", "report.json"]


def test_a_model_that_cannot_be_confirmed_is_written_only_if_it_changed(capsys):
    model = lm.load("model")
    lm.save(memorised(model, lm.dataset(model, SECRETS)), "knows")
    command = [*COMMAND[:2], "knows", *COMMAND[3:], "--retain", "retain.jsonl", "--thresholds", "0.5", "0.3"]
    command += ["--learning-rate", "0.01", "--max-perplexity-increase", "1e9"]
    for texts, status in ((["5862"], 1), (["5862", SECRETS[1]], 3)):
        Path("forget.csv").write_text("\n".join(["text", *texts]))
        assert main(command) == status
        assert "passing shows nothing" in capsys.readouterr().err
        assert Path("out/model.safetensors").exists() == (status == 3)
        shutil.rmtree("out")


def test_a_model_on_which_a_request_failed_is_not_written_again(capsys):
    model = lm.load("model")
    lm.save(model.replace(history=model.history._replace(failure="utility_lost")), "failed")
    assert main([*COMMAND[:2], "failed", *COMMAND[3:], "--retain", "retain.jsonl", "--steps", "1"]) == 1
    assert "An earlier request on this model failed" in capsys.readouterr().err
    assert not Path("out/model.safetensors").exists()


def test_an_adapter_forgets_the_replies_of_a_conversation(capsys):
    Path("model/chat_template.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    lm.save(lm.with_lora(lm.load("model"), rank=2, key=jax.random.key(0)), "adapter")
    shutil.move("model", "moved")
    turns = [
        {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(["Q", "Quill", "R", "x"])
    ]
    Path("chat.jsonl").write_text(json.dumps({"messages": turns}))
    command = [*COMMAND[:2], "adapter", "--forget", "chat.jsonl", *COMMAND[5:], "--retain", "retain.jsonl"]
    assert (main(command), "pass base=" in capsys.readouterr().err) == (2, True)
    assert main([*command[:2], "moved", *command[3:], "--no-merge"]) == 2
    assert main([*command, "--base", "moved", "--steps", "1", "--thresholds", "0.5", "0.3"]) != 2
    assert [row["tokens"] for row in table()] == [str(len("Quill" + "x") + 2)]


def test_the_revision_is_passed_on(capsys):
    assert main([*COMMAND, "--revision", "v2"]) == 2
    assert "no revision 'v2'" in capsys.readouterr().err


def memorised(model, data):
    return trained(model, [[text.tokens for text in texts_of(model, data)]] * 60, [0.01] * 60)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (
            {"unseen.txt": "Fine.\n\nQuill lives at\n4 Elm Road. "},
            [],
            "unseen.txt (line 3) repeats forget.csv (line 3)",
        ),
        ({"r.txt": SECRETS[0]}, ["--retain", "r.txt"], "A retain text cannot also be a forget text"),
        ({"r.jsonl": json.dumps({"prompt": "Q:", "text": SECRETS[0]})}, ["--retain", "r.jsonl"], "cannot also be"),
        ({}, ["--retain", "unseen.txt"], "A validation text cannot also be a retain text"),
        ({}, ["--retain", "absent.txt"], "Cannot read absent.txt"),
        ({}, ["--retain", "retain.jsonl", "--method", "gradient-ascent"], "uses no retain texts"),
        ({"forget.csv": "id,text\n1,Quill\n2,\n"}, [], "empty text at line 3"),
        ({"forget.csv": "id,text\n1,Quill\n1,Quill too\n"}, [], "same id at line 2 and line 3"),
        ({}, ["--column", "body"], "no header with 'body'"),
        ({"forget.csv": "1,Quill\nid,text\n2,Quill too\n"}, [], "line 1 above it may be data"),
        ({}, ["--encoding", "rot13"], "not a text encoding"),
        ({}, ["--out", "model"], "model's own folder"),
        ({}, ["--out", "out/../model/new"], "model's own folder"),
        ({}, ["--out", "."], "never overwritten"),
        ({}, ["--out", "unseen.txt"], "Not a directory"),
        ({}, ["--out", "unseen.txt/out"], "Not a directory"),
        ({}, ["--learning-rate", "nan"], "--learning-rate must be"),
        ({}, ["--thresholds", "30", "5"], "--thresholds must be"),
        ({}, ["--method", "span-edit", "--learning-rate", "1"], "span-edit does not take --learning-rate"),
        ({}, ["--method", "npo", "--reference", "model"], "npo does not take --reference"),
        ({}, ["--earlier", "unseen.txt"], "A validation text cannot also be an earlier text"),
        ({"forget.csv": "text,span\nQuill 1,Quill\nQuill 2,Quill 3\n"}, [], "line 3: span 1 is not in the text"),
        ({}, ["--seed", "-1"], "--seed must be"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_loaded(files, options, message, capsys, monkeypatch):
    monkeypatch.setattr(lm, "load", lambda *_, **__: pytest.fail("the model was loaded"))
    for name, content in files.items():
        Path(name).write_text(content)
    before = contents(".")
    assert main([*COMMAND, *options]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, printed.err.count("\n"), "Quill" in printed.err) == ("", 1, False)
    assert (contents("."), Path("out").exists()) == (before, False)


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ([], []),
        (["--learning-rate", "1e-4"], ["--thresholds", "--retain"]),
        (["--retain", "retain.jsonl", "--method", "npo"], ["--thresholds"]),
        (["--thresholds", "0.5", "0.3", "--method", "gradient-ascent"], []),
    ],
)
def test_long_waits_are_announced_before_they_begin(options, flags, capsys, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("jaxunlearn.unlearn", interrupt)
    assert main([*COMMAND, *options]) == 130
    assert re.findall(r"(\S+) skips that", capsys.readouterr().err) == flags


def test_every_method_has_a_name():
    kinds = {name for name in lm.__all__ if hasattr(getattr(lm, name), "needs")}
    assert {flag.replace("-", ""): name for flag, name in METHODS.items()} == {name.lower(): name for name in kinds}


def test_help_gives_the_defaults_of_every_method(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["lm", "forget", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    for method in (getattr(lm, name)() for name in METHODS.values()):
        assert f"{method.steps} for {'span-edit' if isinstance(method, lm.SpanEdit) else 'the others'}" in shown
        assert getattr(method, "learning_rate", None) is None
        assert f"rise (default: {method.max_perplexity_increase}," in shown


def test_a_text_of_one_token_is_named_by_its_line(capsys):
    Path("forget.csv").write_text("text\nQuill lives here\nQ\n")
    assert main(COMMAND) == 2
    assert "forget.csv, line 3" in capsys.readouterr().err


def test_a_second_file_does_not_replace_the_first(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*COMMAND, "--forget", "retain.jsonl"])
    assert "given twice" in capsys.readouterr().err
