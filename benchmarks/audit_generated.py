"""What an audit costs on generated rows: its references beside training them one by one, and then its verdicts.

Run: python -m benchmarks.audit_generated
"""

import statistics
from functools import partial

import jaxunlearn as ju
from benchmarks import generated
from benchmarks.duel import accuracy
from benchmarks.record import arguments, positive, record
from jaxunlearn.experiment.timing import measure


def main() -> None:
    parser = arguments(__doc__, "audit_generated", repeats=2)
    for name, default in {"rows": 2000, "count": 8, "width": 64, "epochs": 40}.items():
        parser.add_argument(f"--{name}", type=positive, default=default)
    args = parser.parse_args()
    (data, _, holdout), recipe = generated.clusters(args.rows), generated.mlp_recipe(args.width, args.epochs)
    request = generated.random_rows(data, args.rows // 5, 0)
    after = request.resolve(data).after
    trainers = {
        "references": lambda seed: list(ju.audit.references(recipe, data, request, count=args.count, seed=seed)),
        "one_by_one": lambda _: [ju.train(recipe, after, seed=seed) for seed in range(args.count)],
    }
    training, original = measure(trainers, repeats=args.repeats), ju.train(recipe, data)

    def verdict(model: ju.Model, _: int) -> str:
        references = training["references"].value
        return ju.audit.evaluate(original, model, data, request, holdout=holdout, references=references).verdict

    judged = {"original": original, "retrained": training["one_by_one"].value[0]}
    audits = measure({name: partial(verdict, model) for name, model in judged.items()}, repeats=args.repeats)
    figures = {
        name: timing.as_json() | {"accuracy": statistics.mean(accuracy(model, holdout) for model in timing.value)}
        for name, timing in training.items()
    }
    verdicts = {name: timing.as_json() | {"verdict": timing.value} for name, timing in audits.items()}
    record(args.out, {"models": args.count, **figures, "audits": verdicts})


if __name__ == "__main__":
    main()
