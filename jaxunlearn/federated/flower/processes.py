"""Child processes that call nobody, and that end with their parent however it ends."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil
from flwr.supercore.address import parse_address

from jaxunlearn.core.errors import InputError
from jaxunlearn.federated.flower.keys import LOOPBACK

DEFAULT_ADDRESS = "127.0.0.1:8080"
_GRACE_SECONDS = 3.0


def started(
    module: str, arguments: Sequence[Any], folder: Path, stdout: Any = None, stderr: Any = None, **defaults: str
) -> subprocess.Popen[bytes]:
    """`python -m module`, which should call `end_with_parent`. `defaults` are for its environment."""
    command, own = [sys.executable, "-P", "-m", module, *map(str, arguments)], defaults | environment(folder)
    # In a session of its own, so that Ctrl-C reaches only the parent, which ends its children in order.
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, env=own, start_new_session=True
    )


def environment(folder: Path) -> dict[str, str]:
    # Flower's other variables could open its deprecated ports on every interface, or turn on tracing.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
    direct = ",".join(filter(None, [*LOOPBACK, inherited.get("no_proxy") or inherited.get("NO_PROXY")]))
    return inherited | {
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_HOME": str(folder.resolve() / ".flwr"),
        "FLWR_LOG_LEVEL": "WARNING",
        "no_proxy": direct,
        "NO_PROXY": direct,
        "PYTHONPATH": os.pathsep.join(str(Path(each).resolve()) for each in sys.path),
    }


def end_with_parent(end: Callable[[], Any] = lambda: os._exit(0)) -> None:
    """The system closes the pipe from the parent even if that is killed."""

    def watch() -> None:
        while os.read(0, 1024):
            pass
        end()

    threading.Thread(target=watch, daemon=True).start()


def stop(*children: subprocess.Popen[bytes]) -> None:
    """With their own children. Whichever does not end by itself is killed."""
    family: list[psutil.Process] = []
    for child in children:
        if child.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                parent = psutil.Process(child.pid)
                family += [parent, *parent.children(recursive=True)]
        for pipe in filter(None, (child.stdin, child.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()
    deadline = time.monotonic() + _GRACE_SECONDS
    try:
        while any(map(is_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.02)
    finally:
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for child in children:
            child.wait()


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def last_words(log: Path) -> str:
    return " ".join(log.read_text(errors="replace").split())[-400:]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def host_and_port(address: str) -> tuple[str, int]:
    parsed = parse_address(address) if isinstance(address, str) else None
    if parsed is None or not parsed[0]:
        raise InputError(f"address must be a host and a port, such as {DEFAULT_ADDRESS!r}, not {address!r}.")
    return parsed[0], parsed[1]


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def pause(since: float) -> float:
    """Seconds until the next look for something awaited since then: a tenth of the wait so far, within bounds."""
    return min(max((time.monotonic() - since) / 10, 0.04), 1.0)
