"""The shares of one file's rows that are kept out of training."""

import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.experiment.config.section import Section, Share
from jaxunlearn.experiment.config.split import Named


class Shares(Section):
    holdout: Share = 0.2
    validation: Share | None = None

    def _unseen(self, ids: np.ndarray, subjects: np.ndarray | None, named: Named, seed: int) -> list[np.ndarray]:
        """Masks of the holdout and the validation rows. Subjects, if there are any, are drawn whole."""
        pinned, masks = named.rows(ids, subjects), []
        distinct, group = np.unique(np.arange(len(ids)) if subjects is None else subjects, return_inverse=True)
        free, left, rng = np.setdiff1d(group, group[pinned]), len(distinct), np.random.default_rng(seed)
        for key, share in {"holdout": self.holdout, "validation": self.validation}.items():
            share = share if isinstance(share, float) else 0  # there is none, or it has files of its own
            count = round(share * len(distinct))
            if share and (not 0 < count < left or count > len(free)):
                raise InputError(
                    f"data.{key} = {share:g} asks for {count:,} of {len(distinct):,} "
                    f"{'rows' if subjects is None else 'subjects'}, and {len(free):,} are neither named by a request "
                    f"nor held out. Training and {key} each need some: change the share, or add rows."
                )
            chosen = rng.choice(free, count, replace=False)
            free, left = np.setdiff1d(free, chosen), left - count
            masks.append(np.isin(group, chosen))
        return masks


class Flat(Shares):
    """The keys of every kind whose rows are vectors."""

    unit_rows: bool = False
