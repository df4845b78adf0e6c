"""A federation's default class removal against its retraining, on generated images.

Run: python -m benchmarks.federated_generated
"""

import optax

import jaxunlearn as ju
from benchmarks import generated
from benchmarks.duel import class_removal
from benchmarks.record import arguments, positive, record


def main() -> None:
    parser = arguments(__doc__, "federated_generated", repeats=2)
    parser.add_argument("--rows", type=positive, default=5000)
    parser.add_argument("--clients", type=positive, default=10)
    parser.add_argument("--rounds", type=positive, default=20)
    parser.add_argument("--widths", type=positive, nargs="+", default=[32, 64])
    args = parser.parse_args()
    data, *unseen = generated.clusters(args.rows, (4, 4, 16))
    data = ju.federated.partition(data, clients=args.clients, bias=0.5)
    recipe = ju.Recipe(
        lambda key: ju.nets.cnn(generated.CLASSES, key=key, channels=16, widths=args.widths),
        optax.sgd(0.05, momentum=0.9),
        epochs=1,
        batch_size=50,
    )

    def trained(rows: ju.Dataset, seed: int) -> ju.Model:
        return ju.federated.train(recipe, rows, rounds=args.rounds, seed=seed)

    figures = class_removal(trained, (data, *unseen), None, args.repeats)
    setting = f"A CNN, {args.rounds} rounds over {args.clients} clients; the default forgets a class"
    record(args.out, {"setting": setting} | figures)


if __name__ == "__main__":
    main()
