"""From a table to a store's first step."""

import dataclasses
import logging
from typing import Any

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.limits import require_memory
from jaxunlearn.store.data.rows import Rows
from jaxunlearn.store.data.segments import Segments
from jaxunlearn.store.models.coding import Coding
from jaxunlearn.store.settings import Settings, Source
from jaxunlearn.store.version import Step, learner_for
from jaxunlearn.tables.cells import Spelling
from jaxunlearn.tables.identifiers import other_numberings, require_target
from jaxunlearn.tables.reader import read_table

# Of SISA's checkpoints, one for each slice of each shard. Past these, there is at most one for each row.
_FEW_STAGES, _MOST_STAGES = 64, 5_000
# An input's share of one network's weights, with its optimiser's state and a copy of both.
_BYTES_AN_INPUT = 64 * 4 * 3 * 2

log = logging.getLogger(__name__)


def fitting(table: Any, settings: Settings, spelling: dict[str, Any], pretrained: Any = None) -> Step:
    """`settings` name columns as the user typed them. `pretrained` names the encoder of texts, if there is one."""
    roles = {role: getattr(settings, role) for role in ("target", "id", "subject")}
    expect, written = list(filter(None, roles.values())), Spelling(**settings.spelling | spelling)
    cells = read_table(table, expect=expect, spelling=written)
    found: dict[str, Any] = {role: name and cells.find(name) for role, name in roles.items()}
    ignored, categorical = (list(map(cells.find, names)) for names in (settings.ignored, settings.categorical))
    if found["target"] in (found["id"], found["subject"]) or set(ignored) & set(found.values()):
        raise InputError("The target cannot also be the id or the subject, and none of the three can be dropped.")
    text = list(dict.fromkeys(map(cells.find, settings.text)))
    if both := [name for name in text if name in (*found.values(), *ignored, *categorical)]:
        raise InputError(f"{listed(both)} cannot be text and also the target, id or subject, categorical or dropped.")
    settings = dataclasses.replace(settings, **found, ignored=ignored, categorical=categorical, text=text)
    require_target(cells, settings.target, classifies=settings.classifies)
    if pretrained is not None:
        from jaxunlearn.store.data.pinned import pin  # it imports JAX

        settings = dataclasses.replace(settings, encoder=pin(pretrained))
    rows = Rows.of(cells, settings)
    segments = Segments.of(rows, settings)
    coding = Coding.of(segments.sums, settings)
    encoder = coding.encoder
    if settings.model == "sisa":
        _require_few_stages(settings.options, len(rows), learner_for(settings).input_width(settings, coding))
    others = {} if settings.id else other_numberings(cells, ignored)
    overlaps = {name: bool((numbers <= cells.positions[-1]).any()) for name, numbers in others.items()}
    numbered = None if settings.id else int(cells.positions[-1]) + 1
    settings = dataclasses.replace(settings, source=Source(cells.decimal, overlaps, cells.date_orders, numbered))
    numbers = [name for name in encoder.scales if name not in encoder.temporal]
    kinds = {"numbers": numbers, "dates or times": encoder.temporal, "categories": encoder.categories, "text": text}
    for kind, names in kinds.items():
        if names:
            log.info("Read as %s: %s", kind, listed(names, 20))
    if empty := [name for name, places in encoder.positions.items() if not places]:
        log.warning("These columns have no values, and are not used: %s", listed(empty, 20))
    return Step("fit", settings, segments, coding, rows["id"])


def _require_few_stages(options: dict[str, int], rows: int, inputs: int) -> None:
    stages, most = options["shards"] * options["slices"], min(max(rows, _FEW_STAGES), _MOST_STAGES)
    if stages > most:
        raise InputError(f"shards times slices is {stages:,}, over the limit of {most:,} for {rows:,} rows. Use fewer.")
    require_memory("The shards' networks", options["shards"] * inputs * _BYTES_AN_INPUT, "Use fewer shards.")
