"""Each benchmark's result in a few lines, every time with its quality."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.units import duration, percent, quality, size, spread, times
from jaxunlearn.core.history import FAILURES


class Line(NamedTuple):
    job: str
    time: str
    against: str
    quality: str


Lines = Iterator[Line]


def duel(result: Any, job: str | None = None) -> Lines:
    against = f"retrain {spread(result['retrain'])}: {times(result['speed_up'])}"
    against += ", retraining wins" * ((result["speed_up"] or 0) < 1)
    judged = f"{result['status']}; {quality(result['quality'])}"
    yield Line(job or result["setting"], spread(result["unlearn"]), against, judged)


def at_scale(result: Any) -> Lines:
    for case in result["cases"].values():
        yield from duel(case)
        if "not_run" in (peer := case["pytorch"]):
            yield Line("The same in PyTorch", "", "", f"not run: {peer['not_run']}")
        else:
            ratio = case["speed_up"] and peer["median"] / case["unlearn"]["median"]
            yield Line(f"PyTorch's {peer['job']}", spread(peer), f"ours: {times(ratio)}", quality(peer["quality"]))


def curve(result: Any) -> Lines:
    for point in result["points"]:
        yield from duel(point, f"{result['axis']} {point['value']:,}" + " (virtual)" * point.get("virtual", False))


def own_loop(result: Any) -> Lines:
    for point in result["points"]:
        ours, theirs = point["unlearn"], point["retrain"]
        against = f"retrain {duration(theirs['seconds'])}: {times(ours['speedup'])}"
        judged = f"{ours['status']}; within {percent(max(map(abs, point['differences'].values())))} of times by hand"
        yield Line(f"Your own loop, {ours['rows']:,} rows", duration(ours["seconds"]), against, judged)


def pretrained_heads(result: Any) -> Lines:
    against = f"refit on cached features {spread(result['refit'])}: {times(result['speed_up'])}"
    judged = f"logits within {result['gap']:.0e} of a fresh fit's; accuracy {percent(result['accuracy'])}"
    yield Line(f"One person of {result['rows']:,} rows", spread(result["request"]), against, judged)


def pretrained_accuracy(result: Any) -> Lines:
    for case in result["cases"]:
        against = f"tuned probe {percent(case['probe']['accuracy'])}"
        yield Line(f"{case['encoder']} on {case['data']}", "", against, f"ridge {percent(case['ridge']['accuracy'])}")


def pretrained_fine_tuning(result: Any) -> Lines:
    yield Line("Fine-tuning in PyTorch", duration(result["seconds"]), "", f"accuracy {percent(result['accuracy'])}")


def kernels(result: Any) -> Lines:
    for each in result["kernels"]:
        share = f"{percent(each['share'])} of the {each['dtype']} product rate"
        yield Line(each["name"], spread(each["calls"], each["steps"]), share, "values are finite")


def training(result: Any) -> Lines:
    for each in result["speed"]:
        for label, timing in each["calls"].items():
            against = f"{times(each['speed_up'])} the quickest peer" if label == "jaxunlearn" else ""
            judged = f"training accuracy {percent(each['accuracy'][label])}"
            yield Line(f"{each['name']}, {label}", spread(timing, each["steps_per_call"]), against, judged)


def first_request(result: Any) -> Lines:
    for case in result["cases"]:
        ours, theirs = case["unlearn"], case["retrain"]
        judged = quality({"accuracy": ours["accuracy"], "retrained_accuracy": theirs["accuracy"]})
        time, peer = (f"{spread(each)}, {each['compilations']} programs" for each in (ours, theirs))
        against = f"retrain {peer}: {case['ratio']:.2f}× its time"
        yield Line(f"{case['network']}, {case['request']}", time, against, f"{ours['status']}; {judged}")


def streaming(result: Any) -> Lines:
    for run in result["runs"]:
        for name, stage in run["stages"].items():
            told = [f"peak {size(stage['peak'])}", f"{stage['reads']:,} reads of {stage['rows_read']:,} rows"]
            told += [stage[key] for key in ("status", "verdict") if key in stage]
            told += [quality({"accuracy": stage["accuracy"]})] if "accuracy" in stage else []
            job = f"{run['rows']:,} rows, {size(run['file_bytes'])}: {name}"
            yield Line(job, duration(stage["seconds"]), "", "; ".join(told))


def typical(samples: list[dict[str, float]], key: str = "seconds") -> float:
    return statistics.median(each[key] for each in samples)


def store(result: Any) -> Lines:
    for run in result["runs"]:
        judged = "equals a retrain" if "verify --replay" in run["commands"] else "not checked"
        for where, name in (("process", "in a process"), ("commands", "the whole command")):
            request, fit = (typical(run[where][each]) for each in ("forget one", "fit"))
            job = f"{run['model']}, {run['rows']:,} rows of {run['shape']}: one person, {name}"
            against = f"the fit {duration(fit)}"
            if where == "process" and "refit" in run:
                against += f", scikit-learn's {duration(typical(run['refit']['fit']))}"
            yield Line(job, duration(request), against, judged)


def store_kills(result: Any) -> Lines:
    for run in result["runs"]:
        yield Line(f"{run['model']}: {run['kills']:,} kills of {run['action']}", "", "", f"{len(run['faults'])} faults")


def audit_generated(result: Any) -> Lines:
    ours, plain = result["references"], result["one_by_one"]
    judged = f"accuracy {percent(ours['accuracy'])}, one by one {percent(plain['accuracy'])}"
    yield Line(f"{result['models']} references", spread(ours), f"one by one {spread(plain)}", judged)
    for name, each in result["audits"].items():
        yield Line(f"An audit of the {name} model", spread(each), "", each["verdict"])


def audit_forgetting(result: Any) -> Lines:
    judged = f"score {result['quality']:.3f}, ceiling {result['ceiling']:.3f}"
    yield Line(f"The score of {result['models']} models", duration(result["seconds"]), "", judged)


def audit_references(result: Any) -> Lines:
    own = result["references"]
    judged = quality({f"{name}_accuracy": each["mean"] for name, each in own["holdout_accuracy"].items()})
    calls = own["calls"]
    yield Line(f"{own['models']} references", spread(calls["jaxunlearn"]), f"PyTorch {spread(calls['torch'])}", judged)


def audit_people(result: Any) -> Lines:
    for name, each in result["requests"].items():
        honest, memorised = each["standings"]["honest retrain"]["all"], each["standings"]["original"]["memorised"]
        alarms, caught = (f"{own.get('still_exposed', 0)} of {sum(own.values())}" for own in (honest, memorised))
        yield Line(f"Requests of {name}", "", "", f"false alarms {alarms}; memorised people caught {caught}")


def audit_calibration(result: Any) -> Lines:
    return audit_requests({"verdicts": result["models"]})


def audit_requests(result: Any) -> Lines:
    for name, each in result["verdicts"].items():
        yield Line(name, "", "", ", ".join(f"{verdict} ×{count}" for verdict, count in each["verdicts"].items()))


def statuses(result: Any) -> Lines:
    for kind, own in tallies(result).items():
        judged = f"{own['ok']} of {own['requests']} ok, and {own['ok_leaks']} of those leak"
        yield Line(kind, "", f"{own['retrain_leaks']} retrains leak", judged)


def tallies(result: Any) -> dict[str, Counter[str]]:
    """For each kind of request, how many had each status, and how many of those leaked."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for row in result["requests"]:
        status = "failed" if row["status"] in FAILURES else row["status"]
        counts = {"requests": 1, status: 1, f"{status}_leaks": row["leak"], "retrain_leaks": row["retrain_leak"]}
        found[row["kind"]].update({name: int(count) for name, count in counts.items()})
    return found


def linear_drebin(result: Any) -> Lines:
    for kind in ("rows", "columns"):
        for name, each in result[kind].items():
            if "samples" in each:
                yield Line(
                    f"{kind}: {name}", spread(each), "", quality({"distance": statistics.median(each["errors"])})
                )


def linear_classes(result: Any) -> Lines:
    yield _against_refits("77 classes: ten rows", result["figures"])


def linear_sweep(result: Any) -> Lines:
    for point in result["points"]:
        shape = f"{point['rows']:,} x {point['features']:,}, {point['classes']} classes, l2 {point['l2']:g}"
        yield _against_refits(f"{point['loss']}, {shape}: {point['request']}", point["figures"])


def linear_objectives(result: Any) -> Lines:
    for point in result["points"]:
        shape = f"{result['rows']:,} x {point['features']:,}, {point['shape']}"
        yield _against_refits(f"{point['objective']}, {shape}", point["figures"])


def _against_refits(job: str, figures: Any) -> Line:
    refits = ", ".join(f"{name} {spread(figures[name])}" for name in ("our refit", "cold refit") if figures[name])
    return Line(job, spread(figures["request"]), refits, quality({"distance": figures["distance"]}))


def linear_hostile(result: Any) -> Lines:
    judged = f"{len(result['false_exact'])} falsely exact, {len(result['unsolved'])} unsolved"
    yield Line(f"{result['problems']:,} badly conditioned problems", "", "", judged)


def linear_scaling(result: Any) -> Lines:
    for each in result["sizes"]:
        for name, residual in each["gradient_residual"].items():
            against = f"fit {duration(each['fit'])}"
            yield Line(f"{each['rows']:,} rows: {name}", spread(each[name]), against, f"gradient norm {residual:.0e}")


def sisa_drebin(result: Any) -> Lines:
    for name in ("Newton", "20 shards"):
        each = result[name]
        yield Line(name, spread(each["calls"]), "", quality({key: each[key] for key in ("accuracy", "macro_f1")}))


def pipelines(result: Any) -> Lines:
    for task in result["tasks"].values():
        ours, theirs = (task["seconds"][name] for name in ("erase", "fit"))
        judged = f"{task['difference']:.0e} from a tight refit"
        yield Line(task["title"], duration(ours), f"pipeline.fit {duration(theirs)}: {times(theirs / ours)}", judged)


def sisa_estimators(result: Any) -> Lines:
    for task in result["tasks"].values():
        ours, theirs = (task["seconds"][name] for name in ("request", "one model"))
        judged = f"{'exact' if task['exact'] else 'NOT exact'}; score {percent(task['score']['sharded'])}"
        judged += f", one model {percent(task['score']['one model'])}"
        yield Line(task["title"], duration(ours), f"one model {duration(theirs)}: {times(theirs / ours)}", judged)


def influence_refits(result: Any) -> Lines:
    for case in result["cases"]:
        job = f"{case['name']}, {case['shape'][0]:,} × {case['shape'][1]:,}: {case['scores']:,} scores"
        judged = f"rank correlation {case['rank_correlation']:.4f}; {case['estimate']}"
        yield Line(job, duration(case["seconds"]), f"one refit {duration(case['seconds_a_refit'])}", judged)


def influence_labels(result: Any) -> Lines:
    for case in result["cases"]:
        for each in case["rankings"]:
            judged = f"precision {percent(each['precision'])}"
            yield Line(f"{case['rows']:,} rows: {each['name']}", duration(each["seconds"]), "", judged)


def sisa_fashion(result: Any) -> Lines:
    judged = quality({f"{name} accuracy": value for name, value in result["accuracy"].items()})
    for rows, seconds in result["seconds"].items():
        yield Line(
            f"request {rows}", duration(seconds), f"retrain {duration(statistics.mean(result['retrains']))}", judged
        )


def sisa_joint(result: Any) -> Lines:
    if "penalties" in result:
        for penalty, figures in result["penalties"].items():
            yield Line(f"A joint head with a penalty of {penalty}", "", "", quality(figures))
        return
    judged = quality({f"{name} accuracy": each["accuracy"] for name, each in result["quality"].items()})
    yield Line("A joint head forgets a row", spread(result["request"]), f"retrain {spread(result['retrain'])}", judged)


def sisa_large_requests(result: Any) -> Lines:
    for case in result["cases"]:
        job = f"Every shard is hit, {case['head'] or 'no'} head, {'on disk' if case['on_disk'] else 'in memory'}"
        yield Line(job, spread(case["all"]), f"a new fit {spread(case['fit'])}", "exact")


def sisa_routing(result: Any) -> Lines:
    for case in result["cases"]:
        judged = quality({f"{name} error": each["error"] for name, each in case["models"].items()})
        job = f"{case['data']}, {case['users']:,} users, {case['shards']} shards"
        yield Line(job, "", f"{case['ratio']:.2f}× one model's error", judged)


def fine_tuned(result: Any) -> Lines:
    trip, own = result["round_trip"], result["sharded"]
    judged = f"{trip['status']}; {percent(trip['after']['test_agreement'])} of test answers stay"
    yield Line(f"A fine-tuned checkpoint forgets {trip['forgotten']} rows", duration(trip["seconds"]), "", judged)
    against = f"refit {duration(own['refit_seconds'])}: {times(own['refit_seconds'] / own['request_seconds'])}"
    judged = (
        f"accuracy {percent(own['accuracy'])}; {'the' if own['equals_a_fresh_fit'] else 'not the'} bits of a fresh fit"
    )
    yield Line(
        f"{own['settings']['shards']} shards of LoRA forget a row", duration(own["request_seconds"]), against, judged
    )


def deep(result: Any) -> Lines:
    for run in result["runs"]:
        for row in run["methods"]:
            if row["seconds"]:
                keys = ("accuracy", "forget_accuracy", "forgotten_class_accuracy")
                judged = f"{row['status']}; {quality({key: row[key] for key in keys if row.get(key) is not None})}"
                job = f"seed {run['config']['seed']}: {row['label']}"
                yield Line(job, duration(row["seconds"]["first"]), f"{times(row['speedup'])} a retrain", judged)


def rows(result: Any) -> Lines:
    by_method = defaultdict(list)
    for row in result["requests"]:
        by_method[row["method"]].append(row)
    for name, own in by_method.items():
        seconds, accuracy = (statistics.mean(row[key] for row in own) for key in ("seconds", "accuracy"))
        passed = sum(row["verdict"] == "no_leak_detected" for row in own)
        yield Line(
            name, duration(seconds), "", f"{passed} of {len(own)} audits passed; {quality({'accuracy': accuracy})}"
        )


def poisoning(result: Any) -> Lines:
    for run in result["runs"]:
        original, *methods, retrain = run["methods"]
        against = f"retrain {duration(retrain['seconds'])}, to {percent(retrain['accuracy'])}"
        for row in methods:
            judged = f"{row['status']}; accuracy from {percent(original['accuracy'])} to {percent(row['accuracy'])}"
            yield Line(
                f"seed {run['seed']}, {run['request']}: {row['label']}", duration(row["seconds"]), against, judged
            )


def federated(result: Any) -> Lines:
    for part, row in result["parts"].items():
        if "status" in row:
            yield Line(f"class {part}", "", "", f"{row['status']} after {row['rounds']} rounds")


def federated_leaving(result: Any) -> Lines:
    for name, case in result["cases"].items():
        own, retrains = [each["default"] for each in case["requests"]], case["retrains"]
        ours, theirs = (percent(statistics.mean(run["accuracy"] for run in runs)) for runs in (own, retrains))
        rounds = f"{max(run['rounds'] for run in own)} rounds, and a retrain {retrains[0]['rounds']}"
        verdicts = ", ".join(run["verdict"] for run in own)
        yield Line(f"A client leaves: {name}", "", rounds, f"{ours} right against {theirs}; {verdicts}")


def federated_memory(result: Any) -> Lines:
    for run in result["runs"]:
        job = f"{run['per_round']} of {run['clients']:,} clients a round"
        yield Line(job, duration(run["seconds"]), "", f"peak {size(run['peak'])}; the labels are random")


FLOWER_ENGINES = {
    "simulation": "The simulation",
    "warm": "`Server` and `Client.join`",
    "cached": "A process for each message, with the compilation cache",
    "uncached": "A process for each message, without it",
}


def federated_flower(result: Any) -> Lines:
    ours, simulated = (result["engines"][name] for name in ("warm", "simulation"))
    against, judged = f"simulated {duration(simulated['median'])}", f"gap in weights {ours['gap']:.2g}"
    yield Line(f"A round of {result['clients']} clients on Flower", duration(ours["median"]), against, judged)


def lm_agreement(result: Any) -> Lines:
    for each in result["agreement"]:
        yield Line(each["model"], "", "", f"logits within {each['largest_difference']:.1e} of transformers")


def lm_speed(result: Any) -> Lines:
    own = result["extraction"]
    against = f"batched generate {duration(own['peer_seconds'])}: {times(own['speed_up'])}"
    yield Line(
        f"EL10 of {own['tokens']} tokens", duration(own["seconds"]), against, "the same overlap after each prefix"
    )


def lm_step(result: Any) -> Lines:
    judged = f"one step takes MA from {result['before']['ma']:.3f} to {result['after']['ma']:.3f}"
    peer = min(result["torch"], result["torch_compiled"], key=lambda timing: timing["median"])
    yield Line("An update", spread(result["update"]), f"PyTorch {spread(peer)}", judged)


def lm_lora_step(result: Any) -> Lines:
    for step in result["steps"]:
        own, judged = step[step["clock"]], "the same texts and rank" + "; CPU seconds" * (step["clock"] == "cpu")
        yield Line(f"A LoRA update of {step['name']}", spread(own["update"]), f"PEFT {spread(own['peft'])}", judged)


def lm_lora_request(result: Any) -> Lines:
    peak = f"peaks at {result['times_the_weights']:.2f} times the weights, over the imports"
    yield Line(f"A LoRA request, {result['method']}", duration(result["seconds"]), "", peak)


def lm_forget(result: Any) -> Lines:
    for name, row in result["rows"].items():
        if "status" in row:
            judged = f"{row['status']}; {row['forgotten']} forgotten, WikiText perplexity {row['wikitext']:.1f}"
            yield Line(name, duration(row["seconds"]), "", judged)


def lm_secrets(result: Any) -> Lines:
    for model, own in secret_tallies(result).items():
        judged = f"{own['ok']} of {own['requests']} ok; of those, {own['leak']} leak and {own['over_budget']} cost more"
        yield Line(f"Secrets in {model}", "", "", judged)


def secret_tallies(result: Any) -> dict[str, Counter[str]]:
    """For each model, the requests of each status, and what the checks found in those that were "ok"."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for row in result["requests"]:
        status = "failed" if row["status"] in FAILURES else row["status"]
        found[row["model"]].update(["requests", status])
        found[row["model"]].update(fault for fault in ("leak", "over_budget") if row[fault] and status == "ok")
    return found


def lm_secrets_command(result: Any) -> Lines:
    for cache, run in result["runs"].items():
        yield Line(f"One sentence, {cache} cache", duration(run["seconds"]), "", f"exit status {run['exit_status']}")


def lm_passages(result: Any) -> Lines:
    judged = f"{result['status']}; MA {statistics.mean(result['after']['ma']):.2f}"
    yield Line(f"Passages of {result['model']}", duration(result["seconds"]), "", judged)


def tofu(result: Any) -> Lines:
    for row in result["models"][1:]:
        judged = f"forget quality {row['forget_quality']:.2g}, model utility {row['model_utility']:.2f}"
        yield Line(row["label"], duration(row["seconds"]), "", judged)


def lm_adapters(result: Any) -> Lines:
    for name, way in result["ways"].items():
        judged = f"ROUGE {way['original']:.2f}, and {way['paraphrased']:.2f} in other words"
        yield Line(f"{result['shards']} shards: {name}", "", "", judged)


def lm_recovery(result: Any) -> Lines:
    for name, method in result["methods"].items():
        failed = [attempt for attempt, own in method["attempts"].items() if own["failed"]]
        judged = f"{method['verdict']}; {len(failed)} of {len(method['attempts'])} attempts find something"
        yield Line(f"The recovery audit of {name.replace('_', ' ')}", "", "", judged)


def lm_router(result: Any) -> Lines:
    for point in result["points"]:
        judged = f"{percent(point['original'])} of questions, and {percent(point['paraphrased'])} of paraphrases"
        yield Line(f"Routing TOFU to the author's of {point['shards']} shards", "", "", judged)


def lm_canary(result: Any) -> Lines:
    for row in result["updates"]:
        judged = quality({key: row[key] for key in ("exposure", "held_out_accuracy")})
        yield Line(f"{row['requests']} × {row['method']}", "", "", judged)


def lm_canary_full(result: Any) -> Lines:
    judged = f"untrained weights; the solve's residual is {result['diagnostics']['residual']:.2f}"
    yield Line(f"SecondOrder on {result['weights']:,} weights", duration(result["seconds"]), "", judged)


def text_encoders(result: Any) -> Lines:
    for each in result["agreement"]:
        yield Line(each["model"], "", "", f"features within {each['largest_difference']:.1e} of {each['library']}")
    yield from _embedding(result["speed"])


def image_encoders(result: Any) -> Lines:
    yield from _embedding(result["models"])


def _embedding(jobs: Any) -> Lines:
    for each in jobs:
        job = f"{each['model']}, {each['rows']:,} {each['job']}"
        against = f"{each['peer_name']}, {spread(each['peer'])}: {times(each['speed_up'])}"
        yield Line(job, spread(each["ours"]), against, f"features within {each['largest_difference']:.1e}")
