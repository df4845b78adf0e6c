"""Write docs/performance.md, its plots, the README's headlines and two other pages' tables from the results.

Run: python -m benchmarks.document
"""

import argparse
import json
import statistics
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from benchmarks import federated_tables, headlines, lm_recovery_tables, plots, readme, units
from benchmarks.markdown import wrapped
from benchmarks.pieces import PIECES
from benchmarks.record import RESULTS, ROOT, write

PAGE = ROOT / "docs" / "performance.md"
_PIECES = {piece.name: piece for piece in PIECES}


def read(folder: Path = RESULTS) -> dict[str, Any]:
    return {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in sorted(folder.glob("*.json"))}


def speed_ups(value: Any) -> Iterator[dict[str, Any]]:
    """Whatever `against` put in a result, at any depth."""
    if isinstance(value, dict) and {"speed_up", "minimum", "aim"} <= value.keys():
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from speed_ups(each)


def command(results: Mapping[str, Any], name: str) -> str:
    """The command that a result recorded; or, if it has none or was not run, the one in the suite's table."""
    if recorded := results.get(name, {}).get("run", {}).get("command"):
        return recorded
    piece = _PIECES[name]
    return piece.command("two-core" if "two-core" in piece.arguments else "accelerator")


def source(results: Mapping[str, Any], name: str) -> str:
    if name not in results:
        return f"Not run: `{command(results, name)}`."
    return f"`{command(results, name)}` ({units.machine(results[name])})"


def page(results: Mapping[str, Any]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    shown = (units.duration, units.spread, units.times, units.percent, units.size, units.quality, units.rounded)
    templates.filters |= {each.__name__: each for each in (*shown, statistics.mean, statistics.median, plots.crossing)}
    templates.filters |= {"commas": "{:,}".format, "exponent": "{:.0e}".format, "plain": "{:.3g}".format}
    text = templates.get_template("performance.md.jinja").render(
        results=results,
        backends={result["hardware"]["backend"] for result in results.values()},
        speed_ups=speed_ups,
        axes=plots.AXES,
        curves=any(f"scaling_{axis}" in results for axis in plots.AXES),
        source=partial(source, results),
        headlines=headlines,
    )
    return wrapped(text)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    results = read()
    write(PAGE, page(results))
    write(readme.PAGE, readme.page(results))
    write(lm_recovery_tables.PAGE, lm_recovery_tables.page(results["lm_recovery"]))
    write(federated_tables.PAGE, federated_tables.page(results))
    plots.draw(results, PAGE.parent)


if __name__ == "__main__":
    main()
