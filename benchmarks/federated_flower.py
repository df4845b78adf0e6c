"""The time of a round on Flower, on 127.0.0.1 with TLS and node authentication, beside that of a simulated one.

Run: python -m benchmarks.federated_flower
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx
import jax
import numpy as np

import jaxunlearn as ju
from benchmarks import flower_app, generated
from benchmarks.record import arguments, positive, record
from jaxunlearn.federated.flower import keys, processes
from jaxunlearn.federated.flower.runtime import Api

ENGINES = ("warm", "cached", "uncached")
_PROJECT = b"""
project = { name = "benchmark", version = "1.0.0" }
[tool.flwr.app]
publisher = "jaxunlearn"
components = { serverapp = "server_side:app", clientapp = "client_side:app" }
"""
_IMPORTS = b"import os, pathlib; from benchmarks import flower_app\n"
_BUNDLE = {
    "pyproject.toml": _PROJECT,
    "client_side.py": _IMPORTS + b"app = flower_app.client(os.environ['NAME']).client_app()",
    "server_side.py": _IMPORTS + b"at = pathlib.Path.cwd(); app = flower_app.job(at).server_app(at, out=at / 'model')",
}


def on_our_processes(folder: Path, settings: dict[str, str]) -> None:
    words = ["flower", "run", flower_app.__file__, folder, "--clients", *flower_app.CLIENTS]
    subprocess.run([sys.executable, "-m", "jaxunlearn", *map(str, words)], env=os.environ | settings, check=True)


def on_flowers_own(folder: Path, settings: dict[str, str]) -> None:
    """`flower-superlink` and `flower-supernode` as they come, which start a process for each message."""
    # Only now, since importing our package has turned Flower's telemetry off.
    from flwr.cli.build import build_fab_from_files
    from flwr.proto.control_pb2 import ListRunsRequest, RegisterNodeRequest, StartRunRequest
    from flwr.proto.fab_pb2 import Fab

    keys.make_keys(folder, flower_app.CLIENTS)
    port, server, children = processes.free_port(), folder / "server", []
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def start(command: str, own: Path) -> None:
        environment = processes.environment(own) | settings | {"PATH": path, "NAME": own.name}
        children.append(subprocess.Popen([*command.split(), "--host=127.0.0.1"], cwd=own, env=environment))

    with contextlib.ExitStack() as stack:
        stack.callback(lambda: processes.stop(*children))
        start(
            f"flower-superlink --port={port} --enable-supernode-auth --disable-runtime-dependency-installation "
            "--ssl-certfile=certificate.pem --ssl-keyfile=key --ssl-ca-certfile=authority.pem",
            server,
        )
        api = stack.enter_context(Api(f"https://127.0.0.1:{port}", keys.trusting(server), {}))
        while children[0].poll() is None:
            with contextlib.suppress(httpx.ConnectError):
                api.ListRuns(ListRunsRequest())
                break
        for name, key in keys.listed_keys(server).items():
            api.RegisterNode(RegisterNodeRequest(public_key=key))
            start(
                f"flower-supernode --superlink=127.0.0.1:{port} --port={processes.free_port()} "
                "--root-certificates=authority.pem --auth-supernode-private-key=key",
                folder / "clients" / name,
            )
        api.StartRun(StartRunRequest(fab=Fab(content=build_fab_from_files(_BUNDLE)[0])))
        while (status := next(iter(api.ListRuns(ListRunsRequest()).run_dict.values())).status).status != "finished":
            time.sleep(1)
        if status.sub_status != "completed":
            raise RuntimeError(status.details)


def simulated(rounds: int) -> tuple[ju.Model, list[float]]:
    ends: list[float] = []
    recipe, data = flower_app.RECIPE, flower_app.rows()
    return ju.federated.train(recipe, data, rounds=rounds, on_round=lambda *_: ends.append(time.time())), ends


def timed(ends: list[float]) -> dict[str, Any]:
    """Without the first round, which compiles."""
    seconds = np.diff(ends)
    return {"rounds": len(seconds), "median": np.median(seconds), "least": seconds.min(), "most": seconds.max()}


def measured(engine: str, rounds: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = {
            "ROUNDS": str(rounds),
            "JAX_ENABLE_COMPILATION_CACHE": str(engine != "uncached"),
            "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        (on_our_processes if engine == "warm" else on_flowers_own)(folder, settings)
        model, ends = ju.load(folder / "server/model", recipe=flower_app.RECIPE), folder / "server/ends.json"
        pairs = zip(jax.tree.leaves(model), jax.tree.leaves(simulated(rounds)[0]), strict=True)
        return timed(json.loads(ends.read_text())) | {"gap": max(float(np.abs(a - b).max()) for a, b in pairs)}


def main() -> None:
    parser = arguments(__doc__, "federated_flower")
    parser.add_argument("--rounds", type=positive, default=20, help="after the first")
    parser.add_argument("--slow-rounds", type=positive, default=2, help="the same, with a process for each message")
    args = parser.parse_args()
    model, ends = simulated(args.rounds + 1)
    engines = {"simulation": timed(ends)}
    for engine in ENGINES:
        engines[engine] = measured(engine, 1 + (args.rounds if engine == "warm" else args.slow_rounds))
        print(engine, engines[engine], flush=True)
    sizes = {"clients": len(flower_app.CLIENTS), "rows": flower_app.ROWS, "parameters": generated.parameters(model)}
    record(args.out, sizes | {"engines": engines}, "flwr")


if __name__ == "__main__":
    main()
