"""What the processes of test_deployment.py run. The server and a client kill themselves, each once."""

import json
import os
import signal

import jaxunlearn as ju
from jaxunlearn.federated import flower
from tests.federated.flower import parties

# Only to turn a hang into a failure.
PATIENCE = 300
SHORT = ju.federated.Restart(rounds=2, max_drop=0.9)
FATAL_SEED = 7


class Mortal(flower.Client):
    def _answer(self, kind, packet):
        task = packet.header.get("task", {})
        if (self._name, task.get("seed"), task.get("round")) == ("b", FATAL_SEED, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        return super()._answer(kind, packet)


def client(name):
    return parties.client(name, Mortal)


def serve(server):
    def on_round(done, model):
        with (server.folder / "rounds").open("a") as file:
            file.write(f"{done} ")
        if done == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    names, out = ["a", "b"], server.folder
    job = flower.Training(parties.RECIPE, clients=names, rounds=4, seed=1, on_round=on_round, wait=PATIENCE)
    model = server.run(job, out=out / "trained")
    harmed = flower.Training(parties.RECIPE, clients=names, rounds=3, seed=FATAL_SEED)
    server.run(harmed, out=out / "harmed")
    server.run(flower.Forgetting(model, method=SHORT, leaving=["b"], clients=names), out=out / "after")
    (out / "missing").write_text(json.dumps([job.traffic["missing"], harmed.traffic["missing"]]))
