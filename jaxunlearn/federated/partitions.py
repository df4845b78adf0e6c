"""Dealing one data set out to simulated clients."""

import numpy as np

from jaxunlearn.core.data.dataset import Dataset, require_dataset, with_view
from jaxunlearn.core.errors import InputError, require_count, require_number
from jaxunlearn.core.limits import require_memory


def partition(
    data: Dataset, *, clients: int, dirichlet: float | None = None, bias: float | None = None, seed: int = 0
) -> Dataset:
    """The same rows, with `.clients` numbered from 0. Every client gets at least one; by default, an IID share.

    Args:
        dirichlet: Split each class in shares drawn from a Dirichlet distribution of this concentration. Smaller is
            more uneven.
        bias: The partition of Wang et al. (2022): about this share of a client's rows is of its favourite class, and
            the rest is spread over the others. With fewer clients than classes, each has several favourites.
    """
    require_dataset("data", data)
    require_count("clients", clients)
    require_count("seed", seed, least=0)
    if clients > len(data):
        raise InputError(f"{len(data):,} rows cannot be shared among {clients:,} clients. Use fewer clients.")
    if dirichlet is not None and bias is not None:
        raise InputError("dirichlet and bias are two kinds of partition. Pass one of them.")
    rng = np.random.default_rng(seed)
    if dirichlet is None and bias is None:
        owners = rng.permutation(len(data)) % clients
    elif not isinstance(data.y, np.ndarray) or data.y.ndim != 1:
        raise InputError("An uneven partition needs data with one class label a row.")
    else:
        classes, labels = np.unique(data.y, return_inverse=True)
        what = f"The shares of {len(classes):,} classes among {clients:,} clients"
        require_memory(what, 3 * 8 * len(classes) * clients, "Use fewer clients, or an IID partition.")
        if bias is None:
            require_number("dirichlet", dirichlet)
            shares = rng.dirichlet(np.full(clients, dirichlet), len(classes))
        else:
            shares = _biased_shares(len(classes), clients, bias)
        owners = _dealt(labels, shares, rng)
    table, selection, *_ = data.view
    return with_view(data, table.with_clients(selection.positions, owners), selection)


def _biased_shares(classes: int, clients: int, bias: float) -> np.ndarray:
    require_number("bias", bias)
    if bias > 1:
        raise InputError(f"bias is a share of a client's rows, so at most 1, not {bias!r}.")
    period = min(classes, clients)
    favourite = np.arange(classes)[:, None] % period == np.arange(clients) % period
    favourites = favourite.sum(axis=0)
    shares = np.where(favourite, bias / favourites, (1 - bias) / np.maximum(classes - favourites, 1))
    return shares / shares.sum(axis=1, keepdims=True)


def _dealt(labels: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row's client, given each client's share of each class."""
    owners, clients = np.zeros(len(labels), np.int64), shares.shape[1]
    for label, share in enumerate(shares):
        rows = rng.permutation(np.flatnonzero(labels == label))
        # The offset keeps rounding from favouring the same clients in every class.
        places = (np.arange(len(rows)) + rng.random()) / len(rows)
        owners[rows] = np.minimum(np.cumsum(share).searchsorted(places, "right"), clients - 1)
    counts = np.bincount(owners, minlength=clients)
    for empty in np.flatnonzero(counts == 0):
        largest = counts.argmax()
        owners[rng.choice(np.flatnonzero(owners == largest))] = empty
        counts[largest] -= 1
    return owners
