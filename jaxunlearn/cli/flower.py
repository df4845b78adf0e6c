"""`jaxunlearn flower`: keys, a server, a client, or all of them on this machine."""

import argparse
import contextlib
import logging
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxunlearn.core.errors import InputError, SolverError

log = logging.getLogger(__name__)


def register(commands: Any) -> None:
    about = "run a federation between real processes, on Flower"
    flower = commands.add_parser("flower", help=about, description=about, allow_abbrev=False)
    actions = flower.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def action(name: str, command: Callable[[argparse.Namespace], int], about: str, folder: str) -> Any:
        parser = actions.add_parser(name, help=about, description=about, allow_abbrev=False)
        if name != "keys":
            parser.add_argument(
                "app", type=Path, metavar="APP", help="a Python file with client(name) and serve(server)"
            )
        parser.add_argument("folder", type=Path, metavar="DIR", help=folder)
        parser.set_defaults(command=command)
        return parser

    run = action("run", _run, "make the keys, and run the server and its clients on 127.0.0.1", "for keys and journal")
    keys = action("keys", _keys, "make DIR/server and DIR/clients/NAME, or add clients to them", "where they go")
    for parser in (run, keys):
        parser.add_argument("--clients", nargs="+", metavar="NAME", required=True)
    keys.add_argument("--host", default="127.0.0.1", help="the server's name or IP address, as clients reach it")

    server = action("server", _server, "start a SuperLink, and call APP's serve(server)", "the server's folder")
    client = action("client", _client, "start a SuperNode, and answer as APP's client(name)", "the client's folder")
    client.add_argument("--name", required=True)
    for parser in (server, client):
        parser.add_argument("--address", default="127.0.0.1:8080", metavar="HOST:PORT", help="(default: %(default)s)")
        parser.add_argument("--end-with-parent", action="store_true", help=argparse.SUPPRESS)
    for parser in (run, server):
        about = "after which a silent client is a drop-out (default: 600)"
        parser.add_argument("--timeout", type=float, default=600.0, metavar="SECONDS", help=about)


def _keys(arguments: argparse.Namespace) -> int:
    from jaxunlearn.federated.flower.keys import make_keys

    make_keys(arguments.folder, arguments.clients, host=arguments.host)
    print(f"Keep {arguments.folder / 'server'}, and move each folder in {arguments.folder / 'clients'} to its client.")
    return 0


def _server(arguments: argparse.Namespace) -> int:
    serve = _function(arguments, "serve")
    from jaxunlearn.federated.flower.link import Server

    with Server(arguments.address, folder=arguments.folder, timeout=arguments.timeout) as server:
        log.info("The SuperLink listens on %s.", server.address)
        serve(server)
    return 0


def _client(arguments: argparse.Namespace) -> int:
    client = _function(arguments, "client")(arguments.name)
    from jaxunlearn.federated.flower.client import Client

    if not isinstance(client, Client):
        raise InputError(f"client(name) in {arguments.app} must return a flower.Client, not {type(client).__name__}.")
    client.join(arguments.address, folder=arguments.folder)
    return 0


def _function(arguments: argparse.Namespace, name: str) -> Any:
    from jaxunlearn.federated.flower.processes import end_with_parent

    _require_file(app := arguments.app)
    if arguments.end_with_parent:
        end_with_parent()
    from jaxunlearn.cli.cache import use_compilation_cache

    use_compilation_cache()
    sys.path.insert(0, str(app.resolve().parent))  # as for a script, which may import the files beside it
    if not callable(function := runpy.run_path(str(app)).get(name)):
        raise InputError(f"{app} has no function {name}. See examples/federated_flower.py.")
    return function


def _require_file(app: Path) -> None:
    if not app.is_file():
        raise InputError(f"{app} is not a file. APP is a Python file with client(name) and serve(server).")


def _run(arguments: argparse.Namespace) -> int:
    from jaxunlearn.federated.flower import keys, processes

    _require_file(arguments.app)
    keys.make_keys(folder := arguments.folder, arguments.clients)
    common = [f"--address=127.0.0.1:{processes.free_port()}", "--end-with-parent"]

    def start(role: str, own: Path, option: str) -> Any:
        words = ["flower", role, arguments.app.resolve(), own.resolve(), option, *common]
        # They share any GPU, of which each would claim most. Their output must not be lost if they are stopped.
        return processes.started("jaxunlearn", words, own, XLA_PYTHON_CLIENT_PREALLOCATE="false", PYTHONUNBUFFERED="1")

    clients: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        # Or a second run's clients could take the folders of the first's, and end it.
        stack.enter_context(keys.claimed(folder, "run"))
        # The server stops first, or it would take the clients for drop-outs and write that in its journal.
        stack.callback(lambda: processes.stop(*clients.values()))
        stack.callback(processes.stop, server := start("server", folder / "server", f"--timeout={arguments.timeout}"))
        for name in arguments.clients:
            clients[name] = start("client", folder / "clients" / name, f"--name={name}")
        while (status := server.poll()) is None:
            # One that was killed has a negative status, and is a drop-out.
            if failed := [name for name, client in clients.items() if (client.poll() or 0) > 0]:
                raise SolverError(
                    f"Client {failed[0]!r} failed, so all were stopped. The same command resumes the job."
                )
            time.sleep(0.1)
    if status < 0:
        raise SolverError("The server was killed. The same command resumes its job.")
    return status
