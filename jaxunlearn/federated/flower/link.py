"""A SuperLink of our own, and the running of a job's ServerApp against it in this process."""

import contextlib
import secrets
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Self, TypeVar

import httpx
from flwr.app import Context
from flwr.cli.build import build_fab_from_files
from flwr.common.serde import context_from_proto, run_from_proto
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest, StopRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.runtime_pb2 import PullTaskInputRequest
from flwr.serverapp import Grid
from flwr.supercore.constant import TaskType
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid.http_grid import HttpGrid

from jaxunlearn.core.errors import InputError, SolverError, require_number
from jaxunlearn.federated.flower import processes, wire
from jaxunlearn.federated.flower.delivery import Delivery
from jaxunlearn.federated.flower.gate import OWNER_HEADER
from jaxunlearn.federated.flower.job import Job
from jaxunlearn.federated.flower.keys import Folder, claimed, listed_keys, private_key, trusting
from jaxunlearn.federated.flower.processes import DEFAULT_ADDRESS
from jaxunlearn.federated.flower.runtime import Api

_Value = TypeVar("_Value")

_FAREWELL_SECONDS = 20.0
# Every run must have an app bundle. Ours holds no code: each party runs its own.
_BUNDLE = b"""
project = { name = "jaxunlearn", version = "1.0.0" }
[tool.flwr.app]
publisher = "jaxunlearn"
components = { serverapp = "jaxunlearn:none", clientapp = "jaxunlearn:none" }
"""
# Flower keeps the identity of the running task in a global.
_ONE_RUN = threading.Lock()


class Server:
    """Starts a SuperLink with TLS and node authentication, and runs jobs on it. Clients stay between jobs.

    Args:
        address: The host and port to bind. Port 0 takes a free one, and `.address` then says which.
        folder: The server's folder from `make_keys`. The journal of a job, and the list of what has been forgotten,
            are kept there too.
        timeout: Seconds for a client to answer, its compilation included. After that it has dropped out.
    """

    def __init__(self, address: str = DEFAULT_ADDRESS, *, folder: Folder, timeout: float = 600.0) -> None:
        host, port = processes.host_and_port(address)
        require_number("timeout", timeout)
        self.folder, self._timeout, self._closed = Path(folder), timeout, False
        self._keys, tls, secret = listed_keys(self.folder), trusting(self.folder), secrets.token_hex(32)
        private_key(self.folder)
        # The certificate has the name that clients know, which need not be the address that is bound.
        tls.check_hostname = False
        with contextlib.ExitStack() as stack:
            stack.enter_context(claimed(self.folder, "server"))
            port = self._start(stack, host, port, secret)
            self.address = processes.address_of(host, port)
            own = processes.address_of({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
            self._api = stack.enter_context(Api(f"https://{own}", tls, {OWNER_HEADER: secret}))
            with self._reported():
                for name, key in self._keys.items():
                    self._api.RegisterNode(RegisterNodeRequest(public_key=key, name=name))
            self._stack = stack.pop_all()

    def run(self, job: Job[_Value], *, out: Folder | None = None) -> _Value:
        """Run a `Training` or a `Forgetting` to its end, and return its `result`, which raises if a request failed.

        If the same job was interrupted earlier, it goes on from its last finished round.

        Args:
            out: Save the model there before the journal is erased, so that at no moment is the work in memory alone.
        """
        if not isinstance(job, Job):
            raise InputError(f"job must be a Training or a Forgetting, not {type(job).__name__}.")
        if self._closed:
            raise InputError("This server is closed. Run its jobs inside the with block.")
        app = job.server_app(self.folder, timeout=self._timeout, out=out)
        with self._reported(), self._flower_run() as (grid, context):
            app(grid, context)
        return job.result

    def close(self) -> None:
        """Tell the clients to leave, and stop the SuperLink."""
        if not self._closed:
            self._closed = True
            with self._stack, contextlib.suppress(httpx.HTTPError), self._flower_run() as (grid, _):
                delivery = Delivery(grid, self._keys, _FAREWELL_SECONDS)
                delivery.ask(wire.FAREWELL, {name: wire.addressed(name) for name in delivery.online()})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):
            self.close()
        else:
            # After Ctrl-C the clients stay, for the job to resume.
            self._closed = True
            self._stack.close()

    def _start(self, stack: contextlib.ExitStack, host: str, port: int, secret: str) -> int:
        module, log = f"{__package__}.superlink", self.folder / "superlink.log"
        with log.open("wb") as errors:
            link = processes.started(
                module, [self.folder, host, port], self.folder, stdout=subprocess.PIPE, stderr=errors
            )
        stack.callback(processes.stop, link)
        assert link.stdin is not None
        assert link.stdout is not None
        link.stdin.write(f"{secret}\n".encode())
        link.stdin.flush()
        if not (line := link.stdout.readline()):
            raise InputError(f"The SuperLink cannot start on {host}, port {port}: {processes.last_words(log)}")
        return int(line)

    @contextlib.contextmanager
    def _flower_run(self) -> Iterator[tuple[Grid, Context]]:
        with _ONE_RUN:
            bundle = Fab(content=build_fab_from_files({"pyproject.toml": _BUNDLE})[0])
            run = self._api.StartRun(StartRunRequest(fab=bundle)).run_id
            try:
                with self._api.task(token := self._api.acquire(TaskType.SERVER_APP)) as api:
                    given = api.PullTaskInput(PullTaskInputRequest())
                    TaskIdentity.task_id, TaskIdentity.run_id = given.task_id, run
                    TaskIdentity.node_id = given.context.node_id
                    grid = _Grid(api, token)
                    grid.set_run(run_from_proto(given.run))
                    yield grid, context_from_proto(given.context)
            finally:
                # Only a run that is stopped loses its messages. One that completes keeps those that nobody fetched.
                with contextlib.suppress(httpx.HTTPError):
                    self._api.StopRun(StopRunRequest(run_id=run))

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            raise SolverError(
                f"The SuperLink failed: {error!r:.200}. See {self.folder / 'superlink.log'}. A new Server resumes."
            ) from error


class _Grid(HttpGrid):
    def __init__(self, api: Api, token: str) -> None:
        super().__init__(token=token)
        self._client = api
