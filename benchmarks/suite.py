"""Running pieces, each in a process of its own, so that a run can stop anywhere and resume."""

import contextlib
import hashlib
import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, NamedTuple

import psutil

from benchmarks import needs
from benchmarks.pieces import Piece
from benchmarks.record import ROOT, write


class Outcome(NamedTuple):
    piece: Piece
    state: Literal["ran", "kept", "not run", "failed", "left"]
    reason: str = ""
    result: Any = None


class Suite:
    """
    Args:
        folders: Where data may be. A piece uses the first that has all its files.
        hardware: This machine's, as `environment` gives it.
    """

    def __init__(self, size: str, out: Path, folders: Sequence[Path], hardware: dict[str, Any]) -> None:
        self.size, self.out, self.hardware = size, out.resolve(), hardware
        self.folders = [folder.resolve() for folder in folders]

    def run(self, pieces: Sequence[Piece], budget: float = math.inf) -> Iterator[Outcome]:
        """No piece starts in the second half of the budget, and one that is still running at its end is stopped."""
        end = perf_counter() + budget
        # One that was stopped before goes last, or a piece longer than the budget would keep the rest waiting for ever.
        for piece in sorted(pieces, key=self._stopped_at):
            if (result := self.finished(piece)) is not None:
                yield Outcome(piece, "kept", result=result)
            elif reason := self.obstacle(piece):
                yield Outcome(piece, "not run", reason)
            elif (left := end - perf_counter()) < budget / 2:
                yield Outcome(piece, "left", "too little of the time budget remained")
            else:
                yield self._attempt(piece, left)

    def finished(self, piece: Piece) -> Any:
        """Its result, if this command completed it on this hardware."""
        try:
            result = json.loads(self._path(piece).read_text(encoding="utf-8"))
        except (FileNotFoundError, ValueError):
            return None
        run = result.get("run", {})
        same = run.get("command") == piece.command(self.size) and result.get("hardware") == self.hardware
        return result if same and run.get("finished") else None

    def obstacle(self, piece: Piece) -> str | None:
        if piece.files and self._folder(piece) is None:
            return f"it needs --data, with a folder that holds {', '.join(piece.files)}"
        return needs.unmet(*piece.needs)

    def _attempt(self, piece: Piece, seconds: float) -> Outcome:
        draft, log = self._draft(piece), self.out / "logs" / f"{piece.name}.log"
        for folder in (draft.parent, log.parent):
            folder.mkdir(parents=True, exist_ok=True)
        print(f"{piece.name}: {piece.command(self.size)}", file=sys.stderr, flush=True)
        words = [sys.executable, *piece.words(self.size, str(self._folder(piece))), "--out", str(draft)]
        status = _status(words, log, seconds)
        if status is None:
            self._marker(piece).touch()
            return Outcome(piece, "left", f"it was stopped after {seconds:.0f} s, at the end of the time budget")
        if status or not draft.exists():
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            ending = f"it ended with status {status}" if status else "it wrote no result"
            return Outcome(piece, "failed", f"{ending} (see logs/{log.name}): {last}")
        result = json.loads(draft.read_text(encoding="utf-8"))
        result["run"] |= {"command": piece.command(self.size), "finished": True}
        write(self._path(piece), json.dumps(result, indent=1) + "\n")
        draft.unlink()
        self._marker(piece).unlink(missing_ok=True)
        return Outcome(piece, "ran", result=result)

    def _folder(self, piece: Piece) -> Path | None:
        return next((each for each in self.folders if all((each / name).is_file() for name in piece.files)), None)

    def _path(self, piece: Piece) -> Path:
        return self.out / f"{piece.name}.json"

    def _draft(self, piece: Piece) -> Path:
        """Long benchmarks resume from their own partial results, which another command or machine must not find."""
        owner = hashlib.sha256(json.dumps([piece.command(self.size), self.hardware]).encode()).hexdigest()[:12]
        return self.out / "unfinished" / f"{piece.name}-{owner}.json"

    def _marker(self, piece: Piece) -> Path:
        return self._draft(piece).with_suffix(".stopped")

    def _stopped_at(self, piece: Piece) -> float:
        return self._marker(piece).stat().st_mtime if self._marker(piece).exists() else 0.0


def _status(words: list[str], log: Path, seconds: float) -> int | None:
    """The exit status, or None if the time ran out."""
    # An inherited compilation cache would hide what a first call costs.
    variables = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    variables |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(words, cwd=ROOT, env=variables, stdout=file, stderr=subprocess.STDOUT)
    try:
        return process.wait(None if math.isinf(seconds) else seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            for each in [own := psutil.Process(process.pid), *own.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
