"""`[benchmark]`: what a run sweeps, in place of comparing its methods at one size."""

from typing import Annotated, TypeAlias

from pydantic import Field, PositiveInt

from jaxunlearn.experiment.config.section import Section

_Values: TypeAlias = Annotated[list[PositiveInt], Field(min_length=1, max_length=100)] | None


class BenchmarkSettings(Section):
    rows: _Values = None
    # Each in turn is the `count` of the requests that have one.
    counts: _Values = None
    devices: _Values = None
