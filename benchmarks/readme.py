"""The README's headlines, a function for each. Every figure in them is computed from a result."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from benchmarks import federated_tables
from benchmarks.headlines import typical
from benchmarks.markdown import with_table
from benchmarks.record import ROOT
from benchmarks.units import duration, percent, size, times

PAGE = ROOT / "README.md"
Results: TypeAlias = Mapping[str, Any]
# A job, with a link to its method, and what was measured.
Row: TypeAlias = tuple[str, str]


def page(results: Results) -> str:
    """The README as it stands, with the headlines of those results."""
    rows = [headline(results) for headline in HEADLINES]
    return with_table(PAGE.read_text(encoding="utf-8"), "headlines", [("Job", "Result"), *rows])


def _head(results: Results) -> Row:
    head, tuned = results["pretrained_heads"], results["pretrained_fine_tuning"]
    return (
        "[An exact head on all-MiniLM-L6-v2](docs/performance.md#exact-heads) forgets one person of BANKING77",
        f"{duration(head['request']['median'])}, which is {times(head['speed_up'])} faster than a refit on cached "
        f"features. It gets {percent(head['accuracy'])} right, and a full fine-tuning gets "
        f"{percent(tuned['accuracy'])} in {duration(tuned['seconds'])}.",
    )


def _pipeline(results: Results) -> Row:
    tickets, banking = (results["pipelines"]["tasks"][name] for name in ("short", "banking77"))
    capped = tickets["seconds"]["capped fit"] / tickets["seconds"]["erase"]
    return (
        f"[A whole pipeline](docs/performance.md#pipelines) over {tickets['rows']:,} rows with free text forgets one "
        "person, vocabulary included",
        f"{times(tickets['speed_up']['erase'])} faster than `pipeline.fit`, and {times(capped)} faster than one that "
        f"stops unconverged. With BANKING77's {banking['rows']:,} texts and 77 classes, the speed-up is only "
        f"{times(banking['speed_up']['erase'])}.",
    )


def _linear(results: Results) -> Row:
    own = results["linear_drebin"]["rows"]
    cold, warm = (own[name]["mean"] / own["Newton"]["mean"] for name in ("cold refit", "warm refit"))
    points = [point["speed_up"] for point in results["linear_sweep"]["points"] if not point["trivial"]]
    return (
        "[Logistic regression on Drebin](docs/performance.md#linear-models-on-drebin) forgets about 100 rows, to "
        "rounding error",
        f"{times(cold)} faster than scikit-learn's quickest cold refit, and {times(warm)} faster than a warm one. "
        f"On [{len(points)} other shapes](docs/performance.md#linear-models-of-every-shape) whose refit takes over "
        f"20 ms, a request is from {times(max(points))} faster to {times(1 / min(points))} slower than it.",
    )


def _estimators(results: Results) -> Row:
    def cost(name: str) -> str:
        task = results["sisa_estimators"]["tasks"][name]
        speed_up = task["seconds"]["one model"] / task["seconds"]["request"]
        scores = (percent(task["score"][each]) for each in ("sharded", "one model"))
        return "{} faster and gets {} against {}".format(times(speed_up), *scores)

    boosting = results["sisa_estimators"]["tasks"]["boosting"]
    return (
        f"[An estimator in {results['sisa_estimators']['shards']} shards](docs/performance.md#estimators) forgets a "
        "row of Adult, bit for bit as a fresh fit would",
        f"Beside refitting one model, a random forest is {cost('forest')}. Histogram boosting is {cost('boosting')}, "
        f"but one model with fewer rounds gets {percent(boosting['score']['fewer trees'])} in about that time.",
    )


def _store(results: Results) -> Row:
    own = [run for run in results["store"]["runs"] if (run["model"], run["shape"]) == ("logistic", "census")]
    run = max(own, key=lambda run: run["rows"])
    erasures = run["process"]["forget one"]
    written = typical(erasures, "written") / typical(erasures, "stored")
    least = min(_over_the_fit(run["process"]) for run in results["store"]["runs"])
    return (
        f"[The store](docs/performance.md#the-store) erases one person from {run['rows']:,} rows of a logistic "
        "regression, with a receipt",
        f"{duration(typical(erasures))}, which is {times(_over_the_fit(run['process']))} faster than the fit, and it "
        f"rewrites {percent(written)} of the bytes. The whole command takes "
        f"{duration(typical(run['commands']['forget one']))}. On smaller and wider tables, the gain falls to "
        f"{times(least)}.",
    )


def _over_the_fit(process: Any) -> float:
    return typical(process["fit"]) / typical(process["forget one"])


def _secrets(results: Results) -> Row:
    end, requests = results["lm_secrets"]["ends"]["distilgpt2"], results["lm_secrets"]["requests"]
    ratios, drawn_out = ([secret[key] for secret in end["secrets"]] for key in ("loss_ratio", "drawn_out"))
    audits = results["lm_recovery"]["methods"]
    return (
        f"[distilgpt2 forgets {len(ratios)} taught secrets](docs/performance.md#secrets-in-language-models) in "
        f"{sum(each['series'] == 'distilgpt2' for each in requests)} requests",
        f"{sum(map(bool, drawn_out)) or 'None'} can be drawn out, their losses are {_span(ratios, 2)} times an "
        f"untaught model's, and WikiText perplexity rises by {percent(end['untouched']['WikiText']['increase'])}. Of "
        f"{len(requests)} requests on {len({each['model'] for each in requests})} models, "
        f"{sum(each['status'] == 'ok' for each in requests)} say `ok`. On Pythia-70M, [the recovery audit]"
        f"(docs/lm_recovery.md#results) says `{audits['default_with_reference']['verdict']}` if the method had a "
        f"reference model, and `{audits['default']['verdict']}` if it had none.",
    )


def _adapters(results: Results) -> Row:
    run = results["tofu"]
    return (
        "[SmolLM2-135M with routed adapters](docs/tofu.md#results-of-the-small-run) forgets one of "
        f"{run['training_rows'] // run['questions']['forget']} TOFU authors, bit for bit as a fresh fit would",
        f"{times(run['exact']['speedup_over_retrain']['seconds'])} faster than tuning again, with "
        f"{percent(run['exact']['retain_rouge_share'])} of its ROUGE on the other authors.",
    )


def _rows(results: Results) -> Row:
    def ratios(key: str, first_call: bool) -> list[float]:
        def mean(name: str, method: str) -> float:
            own = (row for row in results[name]["requests"] if row["method"] == method)
            return statistics.mean(row[key] for row in own if row["first_call"] == first_call)

        return [100 * mean(name, "default") / mean(name, "full retrain") for name in ("rows_mlp", "rows_cnn")]

    def accuracies(method: str) -> str:
        runs = (results[name]["requests"] for name in ("rows_mlp", "rows_cnn"))
        means = (statistics.mean(row["accuracy"] for row in own if row["method"] == method) for own in runs)
        return " and ".join(map(percent, means))

    return (
        "[An MLP and a small CNN](docs/results/rows.md) forget a tenth of the rows that they memorised, exactly",
        f"The default, a short retrain, takes {_span(ratios('seconds', False))} % of a full one's time once compiled, "
        f"and {_span(ratios('seconds', True))} % on a first call. It gets {accuracies('default')} right, against "
        f"{accuracies('full retrain')}.",
    )


def _class(results: Results) -> Row:
    methods = [row for run in results["class_removal"]["runs"] for row in run["methods"]]
    own, retrains = ([row for row in methods if row["label"] == label] for label in ("default", "retrain"))
    first, *later = (row["seconds"]["first"] for row in own)
    return (
        "[A small ResNet](docs/results/deep.md#a-class) forgets a CIFAR-10 class",
        f"It gets {percent(max(row['forgotten_class_accuracy'] for row in own))} of that class right, and loses at "
        f"most {100 * max(row['other_class_drop'] for row in own):.1f} points on the others. That takes "
        f"{_span(later)} s, or {first:.0f} s with compilation; retraining takes "
        f"{_span(row['seconds']['first'] for row in retrains)} s.",
    )


def _sisa(results: Results) -> Row:
    voting, joint = results["sisa_fashion"], results["sisa_joint_mlp"]
    speed_up = statistics.mean(voting["retrains"]) / voting["seconds"]["1"]
    lost = voting["accuracy"]["one model"] - voting["accuracy"]["ensemble"]
    one_model, with_head = (statistics.mean(joint["by_seed"][name]) for name in ("one model", "joint head"))
    return (
        "[SISA](docs/performance.md#sisa) forgets a Fashion-MNIST row, bit for bit as a fresh fit would",
        f"{times(speed_up)} faster than retraining one model on all the rows, for {100 * lost:.1f} points of "
        f"accuracy. With [a joint head](docs/results/sisa.md#a-joint-head) it loses {100 * (one_model - with_head):.1f}"
        f" points, and is {times(joint['retrain']['median'] / joint['request']['median'])} faster.",
    )


def _federation(results: Results) -> Row:
    parts = results["federated_cifar10"]["parts"]
    labels = federated_tables.forgotten(parts)
    ours, theirs = ([parts[f"{label}: {name}"] for label in labels] for name in ("default", "retrain"))
    lost = max(federated_tables.points_lost(parts, label, "default") for label in labels)
    return (
        "[A federation](docs/results/federated.md) removes a CIFAR-10 class from the layers that it trains on a "
        "pretrained ResNet-18",
        f"It takes {max(each['rounds'] for each in ours)} rounds where retraining takes {theirs[0]['rounds']}, with as "
        f"much work for the clients, and ends at most {lost:.1f} points behind. The published pruning is relearnt "
        "sooner than a retrain.",
    )


def _audit(results: Results) -> Row:
    studies = [results[f"audit_calibration_{name}"] for name in ("fashion", "adult")]
    trials = sum(study["trials"] for study in studies)

    def passed(model: str) -> str:
        verdicts = sum((Counter(study["models"][model]["verdicts"]) for study in studies), Counter[str]())
        return percent(verdicts["no_leak_detected"] / trials)

    return (
        f"[The audit](docs/results/audit.md#error-rates), over {trials} trials",
        f"It passes {passed('honest retrain')} of honest retrains, {passed('half of the rows kept')} of models that "
        f"kept half of the rows, and {passed('hidden from the loss attack')} of those that also hide from the loss "
        "attack.",
    )


def _leaving(results: Results) -> Row:
    cases = results["federated_leaving"]["cases"]
    even, skewed = (
        [request["default"] for name, case in cases.items() if kind in name for request in case["requests"]]
        for kind in ("iid", "skewed")
    )

    def told(runs: list[Any]) -> str:
        exact = sum(run["guarantee"] == "exact" for run in runs)
        return f"{_span(run['rounds'] for run in runs)} rounds, and {exact} of {len(runs)} results are exact"

    return (
        "[A client leaves](docs/performance.md#a-client-leaves) a federation whose retraining takes "
        f"{_span(run['rounds'] for case in cases.values() for run in case['retrains'])} rounds",
        f"With evenly dealt rows it takes {told(even)}. With skewed clients it takes {told(skewed)}.",
    )


def _influence(results: Results) -> Row:
    case = results["influence_labels"]["cases"][0]
    ranks = {each["name"]: each for each in case["rankings"]}
    ours, loss = ranks.pop("ju.influence"), ranks.pop("The loss alone")
    peer = max(ranks.values(), key=lambda each: each["precision"])
    return (
        f"[`ju.influence`](docs/performance.md#influence) ranks {case['rows']:,} Fashion-MNIST rows, a fifth of them "
        "mislabelled",
        f"{percent(ours['precision'])} of the worst fifth are mislabelled, in {duration(ours['seconds'])}. kronfluence "
        f"gets {percent(peer['precision'])} in {duration(peer['seconds'])}, and the loss alone "
        f"{percent(loss['precision'])}.",
    )


def _streaming(results: Results) -> Row:
    run = max(results["streaming"]["runs"], key=lambda run: run["file_bytes"])
    return (
        f"Training, a request and an audit over [a file of {size(run['file_bytes'])}]"
        "(docs/performance.md#data-larger-than-memory)",
        f"Each needs at most {size(max(stage['peak'] for stage in run['stages'].values()))} of memory.",
    )


def _span(values: Iterable[float], digits: int = 0) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{each:.{digits}f}" for each in (ordered[0], ordered[-1])))


HEADLINES = (
    *(_head, _pipeline, _linear, _estimators, _secrets, _adapters, _rows, _class, _sisa, _store, _federation),
    *(_leaving, _audit, _influence, _streaming),
)
