"""How a pretrained encoder, of texts or of images, is compared with its own library."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxunlearn as ju
from jaxunlearn.experiment.timing import measure

Embed = Callable[[Sequence[Any]], np.ndarray]


def agreement(name: str, library: str, theirs: Embed, rows: Sequence[Any]) -> dict[str, Any]:
    """The largest difference in any feature of these rows."""
    encoder = ju.pretrained.load(name)
    ours, expected = encoder.embed(rows), np.concatenate([theirs([row]) for row in rows])
    found = {
        "model": Path(name).name,
        "library": library,
        "rows": len(rows),
        "largest_difference": float(np.abs(ours - expected).max()),
        "largest_feature": float(np.abs(expected).max()),
    }
    print(found, flush=True)
    return found


def speed(name: str, job: str, peers: dict[str, Embed], rows: Sequence[Any], repeats: int) -> dict[str, Any]:
    """Seconds from raw rows to features, for all the rows and for five of them, beside the quickest of the peers."""
    encoder = ju.pretrained.load(name)

    def timings(calls: dict[str, Embed], some: Sequence[Any], repeats: int) -> Any:
        return measure({side: partial(lambda call, _: call(some), calls[side]) for side in calls}, repeats=repeats)

    whole = timings({"ours": encoder.embed, **peers}, rows, repeats)
    best = min(peers, key=lambda side: whole[side].median)
    few = timings({"ours": encoder.embed, best: peers[best]}, rows[:5], repeats)
    found = {
        "model": Path(name).name,
        "job": job,
        "rows": len(rows),
        "ours": whole["ours"].as_json(),
        "peer": whole[best].as_json(),
        "peer_name": best,
        "peer_seconds": {side: whole[side].median for side in peers},
        "speed_up": whole[best].median / whole["ours"].median,
        "five_rows": {"ours": few["ours"].median, "peer": few[best].median},
        "largest_difference": float(np.abs(whole["ours"].value - whole[best].value).max()),
    }
    print(found, flush=True)
    return found
