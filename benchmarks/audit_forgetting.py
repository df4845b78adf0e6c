"""The time of the forgetting score at the competition's size, with the retrain-against-retrain ceiling.

Run: python -m benchmarks.audit_forgetting
"""

import numpy as np

from benchmarks.record import arguments, record
from jaxunlearn.audit.attacks.forgetting import forgetting_score
from jaxunlearn.experiment.timing import timed

TARGET_SECONDS = 60


def main() -> None:
    parser = arguments(__doc__, "audit_forgetting")
    parser.add_argument("--models", type=int, default=512)
    parser.add_argument("--rows", type=int, default=1000)
    args = parser.parse_args()
    # Gaussian confidences. The unlearned models are one standard deviation surer than the retrained ones.
    rng = np.random.default_rng(0)
    centres, spreads = rng.normal(4, 3, args.rows), rng.uniform(0.5, 3, args.rows)
    unlearned = rng.normal(centres + spreads, spreads, (args.models, args.rows))
    retrained = rng.normal(centres, spreads, (2 * args.models, args.rows))

    seconds, result = timed(lambda: forgetting_score(unlearned, retrained))
    verdict = "within" if seconds < TARGET_SECONDS else "OVER"
    print(
        f"{args.models} models, {args.rows:,} rows: {seconds:.1f} s, {verdict} the target of {TARGET_SECONDS} s; "
        f"quality {result.quality:.3f}, ceiling {result.ceiling:.3f}"
    )
    sizes = {"models": args.models, "rows": args.rows, "target_seconds": TARGET_SECONDS}
    record(args.out, {**sizes, "seconds": seconds, "quality": result.quality, "ceiling": result.ceiling})


if __name__ == "__main__":
    main()
