"""What a run of the suite found, as Markdown."""

from collections.abc import Iterable, Sequence

from benchmarks import units
from benchmarks.suite import Outcome


def summary(size: str, outcomes: Sequence[Outcome]) -> str:
    done = [each for each in outcomes if each.result is not None]
    parts = [f"# Benchmarks at the {size} size"]
    if done:
        parts.append(f"{units.machine(done[0].result)}. Brackets hold the quickest and the slowest warm call.")
        if size == "smoke":
            parts.append(
                "This size shows that the benchmarks run. Its problems are too small for their times to matter."
            )
        lines = [(each.piece.name, *line) for each in done for line in each.piece.headline(each.result)]
        parts.append(_table(("Piece", "Job", "Time", "Against", "Quality"), lines))
    headings = ("Piece", "Family", "State", "Wall time", "Peak host memory", "Peak device memory")
    parts.append(_table(headings, map(_cost, outcomes)))
    reasons = [f"- {each.piece.name}, {each.state}: {each.reason}" for each in outcomes if each.reason]
    return "\n\n".join([*parts, *(["\n".join(reasons)] if reasons else [])]) + "\n"


def _cost(outcome: Outcome) -> list[str]:
    cells = [outcome.piece.name, outcome.piece.family, outcome.state]
    if outcome.result is None:
        return [*cells, "", "", ""]
    run = outcome.result["run"]
    device = units.size(run["peak_device_bytes"]) if run["peak_device_bytes"] else "not reported"
    return [*cells, units.duration(run["seconds"]), units.size(run["peak_host_bytes"]), device]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, ["---"] * len(headings), *rows])
