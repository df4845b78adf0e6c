"""Messages to clients by name, over a Flower Grid. A name belongs to the node that holds its key."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Collection, Mapping

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from jaxunlearn.core.errors import listed
from jaxunlearn.federated.flower.processes import pause

log = logging.getLogger(__name__)

# With more clients than this, each one's reply is looked for less often.
_BRISK_CLIENTS = 4


class Delivery:
    def __init__(self, grid: Grid, keys: Mapping[str, bytes], timeout: float) -> None:
        self._grid, self._timeout, self._names = grid, timeout, {key: name for name, key in keys.items()}

    def online(self) -> dict[str, int]:
        """Each connected client's node. One whose key is not ours is never sent anything, whoever registered it."""
        nodes = self._grid.get_nodes()
        return {self._names[node.public_key]: node.node_id for node in nodes if node.public_key in self._names}

    def gather(self, names: Collection[str], seconds: float) -> None:
        """Wait until all are connected, or the time is up."""
        since, said = time.monotonic(), False
        while absent := sorted(set(names) - set(self.online())):
            if time.monotonic() >= since + seconds:
                log.warning("The clients %s are still absent after %g s.", listed(absent), seconds)
                return
            if not said:
                log.info("Waiting up to %g s for the clients %s.", seconds, listed(absent))
                said = True
            time.sleep(pause(since))

    def ask(self, kind: str, contents: Mapping[str, RecordDict]) -> dict[str, RecordDict]:
        """The replies that came in time, in the order of the names, since a sum of floats depends on its order."""
        online = self.online()
        if not (names := sorted(set(contents) & set(online))):
            return {}
        # Flower takes a reply from any node that knows the message's hash, so no other node must be able to guess it.
        messages = [
            Message(contents[name], online[name], kind, ttl=self._timeout, group_id=secrets.token_hex(16))
            for name in names
        ]
        over, replies = threading.Event(), dict[str, Message]()

        def fetch(name: str, message_id: str) -> None:
            since = time.monotonic()
            # Flower raises errors of many kinds for a reply that is not well formed.
            with contextlib.suppress(Exception):
                while not (found := list(self._grid.pull_messages([message_id]))):
                    if over.wait(pause(since) * max(1, len(names) / _BRISK_CLIENTS)):
                        return
                replies[name] = found[0]

        # A thread for each: once a reply is announced, Flower waits up to two hours for its arrays, whatever the TTL.
        sent = zip(names, self._grid.push_messages(messages), strict=False)
        threads = [threading.Thread(target=fetch, args=pair, daemon=True) for pair in sent if pair[1]]
        deadline = time.monotonic() + self._timeout
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(max(deadline - time.monotonic(), 0))
        finally:
            over.set()
        answers = {name: reply.content for name in names if (reply := replies.get(name)) and reply.has_content()}
        if len(answers) < len(names):
            self.online()  # raises if it is the SuperLink that has gone, which must not pass for drop-outs
        return answers
