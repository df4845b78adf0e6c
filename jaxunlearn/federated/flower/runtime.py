"""Flower's Runtime API, by which an app in a process of its own takes a task from a SuperLink or a SuperNode.

Flower's own callers retry for ever, obey proxies even on loopback, and interrupt their process when a task lapses. Ours
run inside a user's program, so they raise `httpx.HTTPError` instead.
"""

import contextlib
import ssl
import threading
from collections.abc import Iterator, Mapping

import httpx
from flwr.proto.runtime_pb2 import AcquireTaskRequest, SendTaskHeartbeatRequest
from flwr.supercore.constant import TASK_TOKEN_HEADER
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.interceptors import SuperExecAuthHttpInterceptor
from flwr.supercore.retry.retry_invoker import RetryInvoker, constant
from flwr.supercore.runtime import RuntimeHttpClient

# Flower gives a task up after 60 s without one.
_HEARTBEAT_SECONDS = 10.0


class Api(ControlHttpClient, RuntimeHttpClient):
    def __init__(self, url: str, tls: ssl.SSLContext, headers: Mapping[str, str], secret: bytes | None = None) -> None:
        """`secret` is the one that a SuperNode asks of whoever takes its tasks."""
        guarded = {"/flwr.proto.Runtime/AcquireTask"}
        signing = [SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=guarded)] if secret else []
        # A connection that has been idle may be closed just as it is used.
        retry = RetryInvoker(lambda: constant(0.2), (httpx.NetworkError, httpx.RemoteProtocolError), 3, None)
        super().__init__(url, interceptors=signing, verify=tls, retry_invoker=retry)
        self._client.close()
        self._client = httpx.Client(verify=tls, headers=headers, timeout=60, trust_env=False)
        self._url, self._tls, self._headers = url, tls, headers

    def acquire(self, kind: str) -> str:
        """The token of a task that waits; empty if none does."""
        return self.AcquireTask(AcquireTaskRequest(supported_task_types=[kind])).token

    @contextlib.contextmanager
    def task(self, token: str) -> Iterator["Api"]:
        """For that task's calls. Its heart beats until the block ends."""
        over = threading.Event()

        def beat() -> None:
            while not over.wait(_HEARTBEAT_SECONDS):
                # The task's next call finds out. RuntimeError is for a client that has just been closed.
                with contextlib.suppress(httpx.HTTPError, RuntimeError):
                    api.SendTaskHeartbeat(SendTaskHeartbeatRequest())

        with Api(self._url, self._tls, {**self._headers, TASK_TOKEN_HEADER: token}) as api:
            threading.Thread(target=beat, daemon=True).start()
            try:
                yield api
            finally:
                over.set()
