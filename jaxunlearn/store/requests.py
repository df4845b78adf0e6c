"""From a table or a request to the step that a store must take. All that can be refused is refused here."""

import dataclasses
import logging
from collections.abc import Sequence
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jaxunlearn.core.errors import InputError, RequestError, listed
from jaxunlearn.store.coding import Coding
from jaxunlearn.store.ledger import keyed_hashes
from jaxunlearn.store.rows import Rows, targets, unique_ids
from jaxunlearn.store.settings import Settings
from jaxunlearn.store.version import Step, Version
from jaxunlearn.tables.arrow import strings
from jaxunlearn.tables.headers import folded
from jaxunlearn.tables.reader import Cells, find_name

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Preview:
    """What a request would do.

    Attributes:
        ids: Of the rows that it touches.
        share_retrained: For SISA, the work that is replayed, as a share of a fit's. None for a linear model.
        seconds: An estimate, from the times on this store's receipts.
    """

    ids: list[str] = dataclasses.field(repr=False)
    rows: int
    rows_left: int
    method: str
    guarantee: str
    share_retrained: float | None
    seconds: float


def preview(version: Version, step: Step) -> Preview:
    learner, (fit, *later) = step.settings.learner, version.receipts
    share = learner.share_retrained(version, step.rows, step.coding)
    # The quickest request so far stands for the part of the cost that every request pays.
    least = min((each.milliseconds for each in later), default=fit.milliseconds if share is None else 0)
    seconds = (least + (share or 0) * max(fit.milliseconds - least, 0)) / 1000
    ids = step.hit.to_pylist()
    return Preview(ids, len(ids), len(step.rows), learner.METHOD, str(learner.GUARANTEE), share, seconds)


def fitting(cells: Cells, settings: Settings) -> Step:
    """`settings` name columns as the user typed them."""
    roles = {role: getattr(settings, role) for role in ("target", "id", "subject")}
    found: dict[str, Any] = {role: name and cells.find(name) for role, name in roles.items()}
    ignored, categorical = (list(map(cells.find, names)) for names in (settings.ignored, settings.categorical))
    if found["target"] in (found["id"], found["subject"]) or set(ignored) & set(found.values()):
        raise InputError("The target cannot also be the id or the subject, and none of the three can be dropped.")
    settings = dataclasses.replace(settings, **found, ignored=ignored, categorical=categorical)
    rows = Rows.of(cells, settings)
    coding = Coding.fit(rows, settings)
    encoder = coding.encoder
    for kind, names in (("numbers", encoder.scales), ("categories", encoder.categories)):
        if names:
            log.info("Read as %s: %s", kind, listed(names, 20))
    if empty := [name for name, places in encoder.positions.items() if not places]:
        log.warning("These columns have no values, and are not used: %s", listed(empty, 20))
    return Step("fit", settings, rows, coding, rows["id"])


def forgetting(version: Version, keys: dict[str, list[str]], features: Sequence[str], *, skip_unknown: bool) -> Step:
    """`keys` are the names to erase, under "id" and "subject"."""
    settings, rows = version.settings, version.rows
    if keys["subject"] and settings.subject is None:
        raise RequestError("This store was fitted without a subject column. Name the rows by id.")
    masks = [_matching(version, kind, names, skip_unknown=skip_unknown) for kind, names in keys.items() if names]
    revoked = list(dict.fromkeys(_feature(version, name) for name in features))
    touched = masks + [rows.features[name].combine_chunks().is_valid() for name in revoked]
    if not touched:
        raise RequestError("The request matches nothing: it names no row, subject or feature.")
    after, erased = rows, []
    if masks:
        gone, after = rows.where(doomed := reduce(pc.or_, masks)), rows.where(pc.invert(doomed))
        erased = keyed_hashes(version.key, "id", gone["id"].to_pylist())
        if settings.subject is not None:
            names = gone["subject"].unique()
            staying = after["subject"].filter(pc.is_in(after["subject"], names))
            erased += keyed_hashes(version.key, "subject", set(names.to_pylist()) - set(staying.to_pylist()))
    if not len(after) or len(revoked) == rows.features.num_columns:
        raise RequestError("The request leaves nothing to train on. Delete the store instead.")
    after, settings = after.without_features(revoked), dataclasses.replace(settings, ignored=settings.ignored + revoked)
    hit = rows["id"].filter(reduce(pc.or_, touched))
    return Step("forget", settings, after, Coding.fit(after, settings), hit, tuple(revoked), tuple(sorted(erased)))


def correcting(version: Version, cells: Cells) -> Step:
    settings, rows, stored = version.settings, version.rows, version.rows.features
    id_column = settings.id or "id"
    ids = unique_ids(cells, id_column)
    _matching(version, "id", ids.to_pylist(), skip_unknown=False)
    known = [name for name in (id_column, settings.target, settings.subject, *stored.column_names) if name]
    names = [find_name(name, list(dict.fromkeys(known + settings.ignored)), "The store") for name in cells.names]
    if len(set(names)) < len(names):
        raise InputError(f"{cells.source} has two columns for one of the store's. Keep one of them.")
    if ignored := [name for name in names if name in settings.ignored]:
        log.warning("The store does not hold the columns %s, so they are not corrected.", listed(ignored))
    features = {name: _like(stored[name], cells, name) for name in names if name in stored.column_names}
    roles = {"target": targets(cells, settings)} if settings.target in names else {}
    if settings.subject is not None and settings.subject in names:
        roles["subject"] = cells.keys(settings.subject)
        named = roles["subject"].unique().to_pylist()
        if erased := [name for name, by in zip(named, version.erasures("subject", named), strict=True) if by]:
            raise RequestError(f"The subjects {listed(erased)} were erased, and cannot be given rows again.")
    if not (features or settings.target in names or (roles and settings.subject != id_column)):
        raise RequestError(f"{cells.source} has no column to correct besides the id.")
    after = rows.corrected(pc.index_in(rows["id"], ids), roles, features)
    coding = Coding.fit(after, settings)
    for name, categories in coding.encoder.categories.items():
        _require_known_spellings(name, version.coding.encoder.categories.get(name, ()), categories, settings)
    _require_known_spellings(settings.target, version.coding.classes or (), coding.classes or (), settings)
    return Step("correct", settings, after, coding, ids)


def _require_known_spellings(name: str, old: Sequence[str], new: Sequence[str], settings: Settings) -> None:
    """As a fit would. Any other new value is allowed, but is often a slip of the pen."""
    spellings = {folded(each): each for each in old}
    added = sorted(set(new) - set(old))
    for value in added if name not in settings.categorical else ():
        if (twin := spellings.get(folded(value))) is not None and twin in new:
            raise InputError(f"The store spells {value!r} in {name!r} as {twin!r}. Use one spelling.")
    if added:
        log.warning("The correction gives %r values that it did not have: %s", name, listed(added))


def _require_plain_ids(version: Version) -> None:
    settings = version.settings
    columns = [*version.coding.encoder.positions, *settings.ignored, settings.subject or ""]
    if settings.id is None and "id" in map(folded, columns):
        raise RequestError(
            "This store numbers its rows from 0, but its table has a column 'id' too, so an id could mean either. "
            "Name subjects, or fit a new store with that column as the id."
        )


def _like(column: Any, cells: Cells, name: str) -> Any:
    if column.null_count == len(column):
        return cells.feature(name)
    return cells.numbers(name) if pa.types.is_floating(column.type) else cells.categories(name)


def _feature(version: Version, name: str) -> str:
    settings = version.settings
    roles = [each for each in (settings.target, settings.id, settings.subject) if each]
    found = find_name(
        name, list(dict.fromkeys([*version.coding.encoder.positions, *roles, *settings.ignored])), "The store"
    )
    if found in roles:
        raise RequestError(f"{found!r} is the store's target, id or subject. Only an input column can be revoked.")
    if found in settings.ignored:
        raise RequestError(f"The store does not hold {found!r}: it was dropped at the fit, or revoked earlier.")
    return found


def _matching(version: Version, kind: str, names: list[str], *, skip_unknown: bool) -> Any:
    """The mask of the rows that have one of those ids or subjects."""
    if kind == "id":
        _require_plain_ids(version)
    column = version.rows[kind]
    mask = pc.is_in(column, _text_array(names))
    found = set(column.filter(mask).to_pylist())
    near = pc.is_in(_folded(column), _folded(_text_array(names)))
    if twins := column.filter(pc.and_not(near, mask)).unique().to_pylist():
        log.warning("The store also has the %ss %s, which are spelt alike but not named here.", kind, listed(twins))
    if unknown := [name for name in names if name not in found]:
        message = f"{len(unknown):,} of {len(names):,} {kind}s are not in the store: {listed(unknown)}."
        if earlier := [each.request_id for each in version.erasures(kind, unknown) if each]:
            message += f" {len(earlier):,} of those were erased by the requests {listed(dict.fromkeys(earlier))}."
        if not skip_unknown:
            raise RequestError(f"{message} Nothing was changed. Leave them out, and send the request again.")
        log.warning("%s They are skipped.", message)
    return mask


def _folded(text: Any) -> Any:
    plain = pc.all(pc.string_is_ascii(text)).as_py()
    return pc.ascii_lower(text) if plain else pc.utf8_lower(pc.utf8_normalize(text, "NFKD"))


def _text_array(names: list[str]) -> Any:
    try:
        return strings(names)
    except UnicodeEncodeError as error:
        raise RequestError(f"The name {error.object!r} is not valid text. Type it in UTF-8.") from error
