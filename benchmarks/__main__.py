"""Run the benchmarks of every family on the device that JAX finds. Run it again to resume.

The exit status is 0 when nothing that can run here remains, 1 if a piece failed, and 3 if the time budget left some.
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from benchmarks import needs, plots
from benchmarks.pieces import PIECES, SIZES
from benchmarks.record import ROOT, positive, write
from benchmarks.suite import Suite
from benchmarks.summary import summary

# With start-up and the plots, that is under ten minutes.
ACCELERATOR_BUDGET = 540


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--size", choices=SIZES, required=True)
    add("--out", type=Path, metavar="DIR", help="default: out/benchmarks/SIZE")
    add("--data", type=Path, nargs="+", default=[], metavar="FOLDER", help="where the real data sets are")
    add("--only", nargs="+", metavar="NAME", help="pieces or families")
    add("--list", action="store_true", help="show the pieces and their commands, and run nothing")
    add("--budget", type=positive, metavar="SECONDS", help=f"default: {ACCELERATOR_BUDGET} at the accelerator size")
    args = parser.parse_args(words)
    pieces = [piece for piece in PIECES if args.size in piece.arguments]
    if unknown := set(args.only or ()) - {name for piece in pieces for name in (piece.name, piece.family)}:
        parser.error(f"The {args.size} size has no piece or family {', '.join(sorted(unknown))}. See --list.")
    if missing := [str(folder) for folder in args.data if not folder.is_dir()]:
        parser.error(f"--data takes folders, and {', '.join(missing)} is not one.")
    if (out := args.out or ROOT / "out" / "benchmarks" / args.size).is_file():
        parser.error(f"--out takes a folder, and {out} is a file.")
    chosen = [piece for piece in pieces if not args.only or {piece.name, piece.family} & set(args.only)]
    suite = Suite(args.size, out, args.data, needs.hardware())
    if args.list:
        for piece in chosen:
            note = "finished" if suite.finished(piece) else suite.obstacle(piece)
            print(f"{piece.name:26}{piece.family:11}{piece.command(args.size)}" + (f"  # {note}" if note else ""))
        return 0

    outcomes = list(suite.run(chosen, args.budget or (ACCELERATOR_BUDGET if args.size == "accelerator" else math.inf)))
    # What earlier runs finished belongs in the summary and the plots too.
    outcomes += suite.run([piece for piece in pieces if piece not in chosen and suite.finished(piece)])
    outcomes.sort(key=lambda outcome: pieces.index(outcome.piece))
    write(out / "summary.md", text := summary(args.size, outcomes))
    plots.draw({each.piece.name: each.result for each in outcomes if each.result is not None}, out)
    states = {each.state for each in outcomes}
    print(
        text, f"The results are in {out}." + " Run the same command again for the rest." * ("left" in states), sep="\n"
    )
    return 1 if "failed" in states else 3 if "left" in states else 0


if __name__ == "__main__":
    raise SystemExit(main())
