"""What stands before our SuperLink's one port.

Flower serves its Control API on the port that the nodes use, and without authentication. Whoever could reach it could
list a key of their own, or start and stop runs.
"""

import asyncio
import hashlib
import hmac
import time
from collections.abc import Collection

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

OWNER_HEADER = "jaxunlearn-owner"
# Below the 30 s after which a SuperNode gives up on a call.
_HOLD_SECONDS = 20.0


def listing_path(public_key: bytes) -> str:
    """Answers 204 if the key is listed. Flower refuses an unknown key and one still in use with the same words."""
    return f"/listed/{hashlib.sha256(public_key).hexdigest()}"


class Gate:
    """Lets anyone reach the Fleet API, where Flower checks their key, and only the secret's owner reach the rest."""

    def __init__(self, app: ASGIApp, secret: str, keys: Collection[bytes]) -> None:
        self._app, self._secret, self._listings = app, secret.encode(), set(map(listing_path, keys))
        self._pushed, self._posted = False, asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if path == "/v1/fleet/pull-messages":
            await self._hold(scope, receive, send)
        elif scope["type"] == "lifespan" or path.startswith("/v1/fleet/"):
            await self._app(scope, receive, send)
        elif hmac.compare_digest(dict(scope["headers"]).get(OWNER_HEADER.encode(), b""), self._secret):
            self._notice(path)
            await self._app(scope, receive, send)
        else:
            await Response(status_code=204 if path in self._listings else 403)(scope, receive, send)

    def _notice(self, path: str) -> None:
        """A message's arrays follow it, and are all there once the server asks for replies."""
        if path == "/v1/runtime/push-messages":
            self._pushed = True
        elif path == "/v1/runtime/pull-messages" and self._pushed:
            self._posted.set()
            self._pushed, self._posted = False, asyncio.Event()

    async def _hold(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A SuperNode that finds no message sleeps for 3 s, which every round would cost. So its call waits for one."""
        body, deadline = await Request(scope, receive).body(), time.monotonic() + _HOLD_SECONDS
        gone = asyncio.ensure_future(receive())
        try:
            while True:
                posted = self._posted
                answer = await self._answer(scope, body)
                if any(part.get("body") for part in answer) or (left := deadline - time.monotonic()) <= 0:
                    break
                news = asyncio.ensure_future(posted.wait())
                await asyncio.wait([gone, news], timeout=left, return_when=asyncio.FIRST_COMPLETED)
                news.cancel()
                if gone.done():
                    return  # or it would take the message of the node that replaces it
        finally:
            gone.cancel()
        for part in answer:
            await send(part)

    async def _answer(self, scope: Scope, body: bytes) -> list[Message]:
        request, answer = asyncio.Queue[Message](), list[Message]()
        request.put_nowait({"type": "http.request", "body": body})

        async def keep(part: Message) -> None:
            answer.append(part)

        await self._app({**scope, "state": dict(scope.get("state", {}))}, request.get, keep)
        return answer
