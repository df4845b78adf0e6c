"""Train a small CNN between a server and three clients, and then let one of them leave:

    jaxunlearn flower run examples/federated_flower.py federation --clients north east south

Each client's process calls `client`, and the server's calls `serve`. After an interruption, the same command goes on.
"""

import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxunlearn as ju
from jaxunlearn.federated import flower

CLIENTS = ["north", "east", "south"]
RECIPE = ju.Recipe(
    lambda key: ju.nets.cnn(10, channels=1, widths=(16, 32), key=key), optax.adam(0.01), epochs=2, batch_size=32
)


def digits(share: int) -> ju.Dataset:
    """A quarter of the rows: one for each client, and the last for the server."""
    x, y = load_digits(return_X_y=True)
    return ju.Dataset(x[share::4].reshape(-1, 8, 8, 1).astype(np.float32) / 16, y[share::4])


def client(name: str) -> flower.Client:
    return flower.Client(digits(CLIENTS.index(name)), RECIPE, name=name)


def serve(server: flower.Server) -> None:
    unseen, saved = digits(len(CLIENTS)), server.folder / "model"
    validation, test = unseen[0::2], unseen[1::2]
    if not saved.exists():
        server.run(flower.Training(RECIPE, clients=CLIENTS, rounds=15), out=saved)
    model = ju.load(saved, recipe=RECIPE)
    print(f"With {', '.join(model.clients)}: test accuracy {np.mean(model.predict(test) == test.y):.1%}")
    if "south" in model.clients:
        request = flower.Forgetting(model, leaving=["south"], clients=CLIENTS, validation=validation)
        # Saving in the same place erases the model that south helped to train.
        outcome = server.run(request, out=saved)
        print(f"Without south: test accuracy {np.mean(outcome.model.predict(test) == test.y):.1%}")
        print(f"Status {outcome.status}, guarantee {outcome.guarantee}, after {outcome.diagnostics['rounds']} rounds")
