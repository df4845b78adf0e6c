"""What the processes of benchmarks.federated_flower run. It imports no more than a user's own app would."""

import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import optax

import jaxunlearn as ju
from benchmarks import generated
from jaxunlearn.federated import flower

CLIENTS, ROWS = ["a", "b"], 2000
RECIPE = ju.Recipe(
    lambda key: ju.nets.cnn(generated.CLASSES, key=key, channels=3, widths=(32, 64)),
    optax.sgd(0.05, momentum=0.9),
    epochs=1,
    batch_size=50,
)


def rows() -> ju.Dataset:
    data = generated.clusters(ROWS, (8, 8, 3))[0]
    return ju.Dataset(data.x, data.y, clients=np.resize(CLIENTS, ROWS))


def client(name: str) -> flower.Client:
    data = rows()
    return flower.Client(data[data.clients == name], RECIPE, name=name)


def job(folder: Path) -> flower.Training:
    """It notes when each round ends."""
    ends = []

    def on_round(done: int, model: Any) -> None:
        ends.append(time.time())
        (folder / "ends.json").write_text(json.dumps(ends))

    return flower.Training(RECIPE, clients=CLIENTS, rounds=int(os.environ["ROUNDS"]), on_round=on_round)


def serve(server: flower.Server) -> None:
    server.run(job(server.folder), out=server.folder / "model")
