"""The time of the forgetting score at the competition's size, with the retrain-against-retrain ceiling.

Run: python -m benchmarks.audit_forgetting
"""

import argparse
import time
from pathlib import Path

import numpy as np

from benchmarks.record import RESULTS, record
from jaxunlearn.audit.forgetting import forgetting_score

TARGET_SECONDS = 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=512)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=RESULTS / "audit_forgetting.json")
    args = parser.parse_args()
    # Gaussian confidences. The unlearned models are one standard deviation surer than the retrained ones.
    rng = np.random.default_rng(0)
    centres, spreads = rng.normal(4, 3, args.rows), rng.uniform(0.5, 3, args.rows)
    unlearned = rng.normal(centres + spreads, spreads, (args.models, args.rows))
    retrained = rng.normal(centres, spreads, (2 * args.models, args.rows))

    start = time.perf_counter()
    result = forgetting_score(unlearned, retrained)
    seconds = time.perf_counter() - start
    verdict = "within" if seconds < TARGET_SECONDS else "OVER"
    print(
        f"{args.models} models, {args.rows:,} rows: {seconds:.1f} s, {verdict} the target of {TARGET_SECONDS} s; "
        f"quality {result.quality:.3f}, ceiling {result.ceiling:.3f}"
    )
    sizes = {"models": args.models, "rows": args.rows, "target_seconds": TARGET_SECONDS}
    record(args.out, {**sizes, "seconds": seconds, "quality": result.quality, "ceiling": result.ceiling})


if __name__ == "__main__":
    main()
