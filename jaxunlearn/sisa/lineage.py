"""What an ensemble keeps for later requests, and how it takes its place in its folder."""

import dataclasses
import secrets
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
from jax.sharding import Mesh

from jaxunlearn.checkpoint.manifest import Manifest, glance
from jaxunlearn.core.errors import StorageError
from jaxunlearn.sisa.checkpoints import Checkpoints
from jaxunlearn.sisa.joint.cache import Cache
from jaxunlearn.sisa.layout import Layout, Names, name_of
from jaxunlearn.sisa.stages import Members

KIND, ESTIMATORS = "sisa", "estimators"

_Maker = TypeVar("_Maker")


@dataclasses.dataclass(frozen=True, eq=False)
class Lineage(Generic[_Maker]):
    """All that a replay needs besides the rows. Nothing here is computed from an erased row.

    Attributes:
        members: How the shards' models are made: by a recipe, a loop or an estimator.
        made_with: What the fit recorded of its recipe and its setup. See `verification`.
        ancestors: The tokens of the ensembles that this one may replace in its folder; None for any.
        roster: A hash of each of its rows. With it, data from before a request can be brought up to date.
        earlier_sizes: The numbers of rows that it had before its requests.
        loaded: It came through `ju.load`, so neither its recipe nor its data has been checked.
        weights: The ensemble's leaves as training left them.
        cache: The names, among its checkpoints, of what a joint head keeps.
        saved_in: Its folder, if its checkpoints are elsewhere. `ju.save` fills this in.
        token: Tells it from other ensembles. It is random, as a later one keeps it and `identity` is a hash of rows.
    """

    members: _Maker
    layout: Layout
    names: Names
    checkpoints: Checkpoints
    made_with: Mapping[str, Any]
    ancestors: frozenset[str] | None
    roster: np.ndarray
    earlier_sizes: frozenset[int] = frozenset()
    loaded: bool = False
    mesh: Mesh | None = None
    weights: tuple[Any, ...] = ()
    cache: Cache | None = None
    saved_in: list[Path] = dataclasses.field(default_factory=list)
    token: str = dataclasses.field(default_factory=lambda: secrets.token_hex(16))

    @property
    def identity(self) -> str:
        return identity_of(self.names)

    @property
    def all_names(self) -> list[str]:
        return self.stage_names + self.cache_names

    @property
    def cache_names(self) -> list[str]:
        return self.cache.names if self.cache else []

    @property
    def stage_names(self) -> list[str]:
        """Of its checkpoints. Only a recipe leaves any. Other names just tell which rows each shard has seen."""
        return list(chain.from_iterable(self.names)) if isinstance(self.members, Members) else []

    @property
    def folders(self) -> list[Path]:
        """Those that a commit writes. One that it was only saved in counts for as long as an ensemble is there."""
        own = [] if self.checkpoints.folder is None else [self.checkpoints.folder]
        others = [each for each in self.saved_in if each not in own]
        return own + [each for each in others if glance(each).get("kind") in (KIND, ESTIMATORS)]

    def claim(self, folder: Path) -> None:
        """Before a save. The first folder that it is saved in becomes its own."""
        if folder in (folders := self.folders):
            self.require_current()
        elif not folders:
            self.saved_in[:] = [folder]

    def require_current(self, *others: str) -> None:
        """Committing an ensemble that the folder has left behind would bring forgotten rows back.

        Args:
            others: Further identities that the folder may have.
        """
        if self.ancestors is None:
            return
        for folder in self.folders:
            require_present(folder)
            manifest = glance(folder)
            if (
                manifest
                and _identity(manifest) not in (self.identity, *others)
                and _token(manifest) not in self.ancestors
            ):
                raise StorageError(
                    f"{folder} has been committed to since this ensemble was made, and may have forgotten rows that "
                    "this one still knows. Go on with result.model, or with ju.load(folder, recipe=recipe). For "
                    "requests that are only trials, use ju.sisa.Replay(commit=False)."
                )

    def after(self, earlier: "Lineage", size: int, saved_in: list[Path]) -> Self:
        """This one, as the outcome of a request to `earlier`, which had that many rows."""
        manifests = map(glance, earlier.folders)
        tokens = {_token(manifest) for manifest in manifests if _identity(manifest) == earlier.identity}
        return dataclasses.replace(
            self,
            ancestors=frozenset({earlier.token, *tokens, *(earlier.ancestors or ())}),
            earlier_sizes=earlier.earlier_sizes | {size},
            loaded=False,
            saved_in=list(saved_in),
            token=secrets.token_hex(16),
        )


def identity_of(names: Names) -> str:
    return name_of(*(own[-1] for own in names))


def require_present(folder: Path) -> None:
    if not folder.is_dir():
        raise StorageError(f"The ensemble's folder {folder} is gone. If it was moved, load it from where it is now.")


def _identity(manifest: Manifest) -> str | None:
    return manifest.get("settings", {}).get("identity")


def _token(manifest: Manifest) -> str:
    """Release 0.1.0 wrote none, but the name of its subfolder is random too."""
    return str(manifest.get("settings", {}).get("token") or manifest.get("folder"))
