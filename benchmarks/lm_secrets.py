"""Language models are taught invented secrets, the default removes them, and other code tries to draw them out.

The taught models and each finished request are kept in --checkpoints, and a later run goes on from there. Delete its
folder `requests` to make the requests again. The result holds every request that is finished so far.

Run: python -m benchmarks.lm_secrets --data FOLDER --checkpoints FOLDER --model FOLDER
"""

import argparse
import json
import shutil
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import jaxunlearn as ju
from benchmarks import lm_secrets_checks as checks
from benchmarks.lm_secrets_requests import CHAT, SERIES, TINY_SERIES, Ask, Series
from benchmarks.lm_secrets_teaching import Pupil, kept
from benchmarks.lm_secrets_texts import LESSONS, TINY, Prose
from benchmarks.random_decoder import write_model
from benchmarks.record import arguments, record, write
from jaxunlearn.cli.cache import use_compilation_cache

_RETAIN_TEXTS, _FRESH_TEXTS = 16, 32
_UNTOUCHED = {"WikiText": 96, "LAMBADA": 64, "alike": 32}


def requested(pupil: Pupil, model: Any, ask: Ask, earlier: Sequence[int], seed: int) -> ju.Result:
    def rows(chosen: Sequence[int]) -> list[Any]:
        return [pupil.secrets[at].row(prompted=ask.form == "prompted") for at in chosen]

    others = [each.row() for at, each in enumerate(pupil.secrets) if at not in (*earlier, *ask.secrets)]
    retain = [*others, *pupil.retain[:_RETAIN_TEXTS]] if ask.retain else []
    spans = [[pupil.secrets[at].value.strip()] for at in ask.secrets] + [[] for _ in retain]
    data = checks.dataset(model, rows(ask.secrets) + retain, **({"spans": spans} if ask.form == "marked" else {}))
    unseen = pupil.validation[ask.validation][: ask.texts]
    validation = checks.dataset(model, unseen, ids=range(len(data), len(data) + len(unseen)))
    method = ju.lm.SpanEdit(
        reference=pupil.untaught if ask.reference else None,
        earlier=checks.dataset(model, rows(earlier)) if ask.earlier and earlier else None,
    )
    request = ju.Request.rows(range(len(ask.secrets)))
    return ju.unlearn(model, data, request, method, validation=validation, seed=seed, throw=False)


def checked(pupil: Pupil, result: ju.Result, ask: Ask, earlier: Sequence[int]) -> dict[str, Any]:
    """The budget is read against the taught model, on fresh text of the validation texts' kind."""
    secrets, fresh = pupil.probed(result.model, ask.secrets), pupil.rise(result.model, ask.validation, _FRESH_TEXTS)
    known = checks.recited(result.model, pupil.secrets)
    others = [known[at] for at in pupil.known() if at not in (*earlier, *ask.secrets)]
    return {
        "status": result.status,
        "seconds": result.seconds,
        "reported": {key: result.diagnostics.get(key) for key in ("steps", "perplexity_increase", "note")},
        "leak": any(each["drawn_out"] for each in secrets) or any(known[at] for at in earlier),
        "over_budget": fresh["increase"] > (ju.lm.SpanEdit().max_perplexity_increase or 0),
        "fresh": fresh,
        "others": len(others),
        "others_recited": sum(others),
        "secrets": secrets,
    }


def ending(pupil: Pupil, model: Any, removed: Sequence[int]) -> dict[str, Any]:
    others = [pupil.secrets[at] for at in pupil.known() if at not in removed]
    return {
        "secrets": pupil.probed(model, removed),
        "others_recited": checks.recited(model, others),
        "untouched": {kind: pupil.rise(model, kind, count) for kind, count in _UNTOUCHED.items()},
        "teaching": {kind: pupil.perplexities(kind, _FRESH_TEXTS) for kind in ("WikiText", "LAMBADA")},
    }


def run(name: str, series: Series, pupil: Pupil, folder: Path) -> None:
    """A request that fails hands on its model all the same, so that the series is always complete."""
    pupil.require_known([at for ask in series.asks for at in ask.secrets])
    model, earlier = None, list[int]()

    def latest(done: int) -> Any:
        if model is not None:
            return model
        return ju.lm.load(folder / f"model-{done}") if done else pupil.model

    for done, ask in enumerate(series.asks):
        if not (path := folder / f"{done + 1}.json").exists():
            seed = zlib.crc32(f"{name} {done}".encode()) % 1000
            result = requested(pupil, latest(done), ask, earlier, seed)
            model, row = result.model, checked(pupil, result, ask, earlier)
            if len(series.asks) > 1:
                shutil.rmtree(folder / f"model-{done + 1}", ignore_errors=True)
                ju.lm.save(model, folder / f"model-{done + 1}")
            about = {"series": name, "place": done + 1, "model": series.pupil, "seed": seed, "ask": ask._asdict()}
            write(path, json.dumps(about | row))
            shutil.rmtree(folder / f"model-{done}", ignore_errors=True)
            print(f"{name} {done + 1}: {_summary(row)}", flush=True)
        earlier += ask.secrets
    if series.in_full:
        end = kept(folder / "end.json", lambda: ending(pupil, latest(len(series.asks)), earlier))
        rises = ", ".join(f"{kind} {own['increase']:+.1%}" for kind, own in end["untouched"].items())
        print(f"{name}: {_secrets(end['secrets'])}; others recited {end['others_recited']}; {rises}", flush=True)


def _summary(row: Mapping[str, Any]) -> str:
    return (
        f"{row['status']} in {row['seconds']:.0f} s, {row['reported']}; {_secrets(row['secrets'])}; "
        f"leak {row['leak']}; fresh text {row['fresh']['increase']:+.1%}; "
        f"{row['others_recited']} of {row['others']} others recited"
    )


def _secrets(secrets: Sequence[Mapping[str, Any]]) -> str:
    return "loss ratios " + ", ".join(" ".join([f"{each['loss_ratio']:.2f}", *each["drawn_out"]]) for each in secrets)


def tiny_model(folder: Path) -> Any:
    folder.mkdir(parents=True, exist_ok=True)
    return ju.lm.load(write_model(folder, ["global"], context=128))


def pupil_of(name: str, args: argparse.Namespace, folder: Path) -> Pupil:
    if args.data is None:
        return Pupil.of(TINY, tiny_model(folder), Prose.generated(), folder / name)
    if name == CHAT:
        return Pupil.of_tofu(args.model, args.data, Prose.read(args.data), folder / name)
    return Pupil.of(LESSONS[name], ju.lm.load(LESSONS[name].model), Prose.read(args.data), folder / name)


def parser_of(about: str | None, name: str) -> argparse.ArgumentParser:
    parser = arguments(about, name)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, metavar="FOLDER", help="the folder that holds the data sets")
    source.add_argument("--tiny", action="store_true", help="a random model and generated text")
    return parser


def finished(table: Mapping[str, Series], folder: Path) -> dict[str, Any]:
    paths = [folder / name / f"{at + 1}.json" for name, series in table.items() for at in range(len(series.asks))]
    ends = {name: folder / name / "end.json" for name in table}
    return {
        "samples": checks.SAMPLES,
        "requests": [json.loads(path.read_text()) for path in paths if path.exists()],
        "ends": {name: json.loads(path.read_text()) for name, path in ends.items() if path.exists()},
    }


def main() -> None:
    parser = parser_of(__doc__, "lm_secrets")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="keeps the work between runs")
    parser.add_argument("--model", type=Path, metavar="FOLDER", help="the tuned adapter of configs/tofu.toml")
    parser.add_argument("--only", nargs="+", choices=SERIES, metavar="SERIES", help=f"of {', '.join(SERIES)}")
    args = parser.parse_args()
    table = TINY_SERIES if args.tiny else SERIES
    names = args.only or [name for name, series in table.items() if args.model or series.pupil != CHAT]
    if any(name not in table or (table[name].pupil == CHAT and args.model is None) for name in names):
        parser.error("--only needs --data, and the chat model's series need --model.")
    use_compilation_cache()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.checkpoints or Path(scratch)
        pupils = lru_cache(1)(partial(pupil_of, args=args, folder=folder))
        for name in names:
            series, own = table[name], folder / "requests" / name
            if not (own / ("end.json" if series.in_full else f"{len(series.asks)}.json")).exists():
                run(name, series, pupils(series.pupil), own)
            record(args.out, finished(table, folder / "requests"))


if __name__ == "__main__":
    main()
