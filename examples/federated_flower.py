"""Train a small CNN between a server and three client processes on 127.0.0.1, and then forget a digit:

    python examples/federated_flower.py

This process is the server. It starts each client as `federated_flower.py --client NAME --address HOST:PORT`.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import NoReturn

# Before Flower is imported. The clients inherit them.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
# Four processes share this machine, and each would claim most of a GPU's memory.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("FLWR_LOG_LEVEL", "WARNING")

import numpy as np
import optax
import psutil
from sklearn.datasets import load_digits

import jaxunlearn as ju
from jaxunlearn.federated import flower

CLIENTS = ("north", "east", "south")
DIGIT = 3
RECIPE = ju.Recipe(
    lambda key: ju.nets.cnn(10, channels=1, widths=(16, 32), key=key), optax.adam(0.01), epochs=2, batch_size=32
)


def digits(share: int) -> ju.Dataset:
    """A quarter of the rows: one for each client, and the last for testing."""
    x, y = load_digits(return_X_y=True)
    return ju.Dataset(x[share::4].reshape(-1, 8, 8, 1).astype(np.float32) / 16, y[share::4])


@contextlib.contextmanager
def client_process(name: str, address: str) -> Iterator[None]:
    # In a session of its own, so that Ctrl-C reaches only the server, which then ends it.
    command = [sys.executable, __file__, "--client", name, "--address", address]
    process = subprocess.Popen(command, start_new_session=True)
    try:
        yield
    finally:
        process.kill()
        process.wait()


def accuracies(model: ju.Model, test: ju.Dataset) -> str:
    right, forgotten = model.predict(test) == test.y, test.y == DIGIT
    return f"test accuracy {right[forgotten].mean():.1%} on digit {DIGIT}, {right[~forgotten].mean():.1%} on the others"


def serve() -> None:
    test = digits(len(CLIENTS))
    with contextlib.ExitStack() as clients, flower.Server("127.0.0.1:0", timeout=120) as server:
        for name in CLIENTS:
            clients.enter_context(client_process(name, server.address))
        print(f"Serving {len(CLIENTS)} clients on {server.address}", flush=True)
        model = server.run(flower.Training(RECIPE, clients=CLIENTS, rounds=10))
        print(f"Trained: {accuracies(model, test)}", flush=True)
        outcome = server.run(flower.Forgetting(model, [DIGIT], clients=CLIENTS))
    print(f"Forgot:  {accuracies(outcome.model, test)}")
    print(f"Status {outcome.status}, guarantee {outcome.guarantee}")
    for name in ("pruned_channels", "channels", "shrinks", "recovered", "rounds", "surveys", "bytes", "missing"):
        print(f"  {name}: {outcome.diagnostics[name]}")


def stop(*_: object) -> NoReturn:
    """Ends here and now, since a KeyboardInterrupt is dropped if it is raised while JAX collects garbage."""
    clients = psutil.Process().children()
    for client in clients:
        client.kill()
    psutil.wait_procs(clients)
    os.write(2, b"Interrupted. The clients have been stopped.\n")
    os._exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--client", choices=CLIENTS, help="be this client, and not the server")
    parser.add_argument("--address", default="127.0.0.1:8080", help="the server that the client joins")
    arguments = parser.parse_args()
    if arguments.client:
        data = digits(CLIENTS.index(arguments.client))
        flower.Client(data, RECIPE, name=arguments.client).join(arguments.address, timeout=300)
        return
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    serve()


if __name__ == "__main__":
    main()
