"""Progress through rounds of unknown length, with an estimate of the time left: on a bar, or else in the log."""

import logging
from time import perf_counter

from tqdm import tqdm

log = logging.getLogger(__name__)

# Until a round has been seen: its steps, and the checks after it as a number of steps.
_USUAL_STEPS, _CHECKING_STEPS = 16, 5
_LOG_SECONDS = 5.0


class Progress:
    def __init__(self, bar: tqdm) -> None:
        self._bar, self._times, self._logged = bar, list[float](), -_LOG_SECONDS
        self._steps, self._expected, self._checking = 0, _USUAL_STEPS, 0.0

    def begin_round(self) -> None:
        if self._times:
            self._expected, self._checking = len(self._times), perf_counter() - self._times[-1]
        self._times = []

    def update(self, steps: int) -> None:
        self._steps += steps
        self._times.append(now := perf_counter())
        self._bar.update(steps)
        # A round's first step may compile, so only the later ones are timed.
        if (done := len(self._times)) < 2:
            return
        step = (now - self._times[0]) / (done - 1)
        seconds = max(self._expected - done, 1) * step + (self._checking or _CHECKING_STEPS * step)
        left = f"about {_duration(seconds)} left if this round is the last"
        self._bar.set_postfix_str(left)
        if self._bar.disable and now - self._logged >= _LOG_SECONDS:
            self._logged = now
            log.info("Step %d: %s", self._steps, left)


def _duration(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
