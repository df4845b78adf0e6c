"""Which of Flower's connections is which client."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

from flwr.common import GetPropertiesIns, Scalar
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy

from jaxunlearn.core.data.schema import Schema
from jaxunlearn.core.errors import listed
from jaxunlearn.federated.flower import wire

log = logging.getLogger(__name__)

_NAME_SECONDS = 30.0
_POLL_SECONDS = 0.05


class Roster:
    """A name belongs to the first connection that claims it, for as long as that lasts."""

    def __init__(self, names: Collection[str], refuse: Callable[[str], None]) -> None:
        self._names, self._refuse = names, refuse
        self._holders: dict[str, ClientProxy] = {}
        self._seen: set[str] = set()
        self._columns: dict[str, Schema] = {}
        self._settled = Schema()

    def columns(self) -> Schema:
        """The column names of the first client, by name, that has given any. Once known, they stay."""
        if not any(self._settled):
            self._settled = next((each for _, each in sorted(self._columns.items()) if any(each)), Schema())
        return self._settled

    def gather(self, manager: ClientManager, seconds: float) -> None:
        """Wait until all are connected, or the time is up."""
        deadline = time.monotonic() + seconds
        while absent := sorted(set(self._names) - set(self.connected(manager))):
            if time.monotonic() >= deadline:
                log.warning("Starting without the clients %s, after waiting %g s.", listed(absent), seconds)
                return
            time.sleep(_POLL_SECONDS)

    def connected(self, manager: ClientManager) -> dict[str, ClientProxy]:
        # A copy, since other threads add to the manager's own. It is in the order of arrival.
        live = manager.all().copy()
        self._holders = {name: proxy for name, proxy in self._holders.items() if proxy.cid in live}
        new = [proxy for cid, proxy in live.items() if cid not in self._seen]
        self._seen = set(live)
        with ThreadPoolExecutor(len(new) or 1) as pool:
            for proxy, (name, columns) in zip(new, pool.map(_asked, new), strict=True):
                if problem := self._problem(name):
                    self._refuse(problem)
                    pool.submit(_asked, proxy, refused=problem)
                else:
                    self._holders[str(name)], self._columns[str(name)] = proxy, columns
        return self._holders

    def _problem(self, name: Scalar | None) -> str | None:
        if name is None:
            return "A connection gave no client name."
        if name not in self._names:
            return f"A connection calls itself {name!r}, which is not among the clients {listed(self._names)}."
        if name in self._holders:
            return f"A second connection calls itself client {name!r}."
        return None


def _asked(proxy: ClientProxy, **notice: Scalar) -> tuple[Scalar | None, Schema]:
    """The names that it gives for itself and for its columns."""
    # Each of Flower's transports has errors of its own for a peer that has gone.
    with contextlib.suppress(Exception):
        given = proxy.get_properties(GetPropertiesIns(notice), _NAME_SECONDS, 0).properties
        return given["name"], wire.decode_columns(given["columns"]) if "columns" in given else Schema()
    return None, Schema()
