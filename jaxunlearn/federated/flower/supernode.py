"""`flower-supernode`, which signs off with its SuperLink when its parent ends."""

import os
import signal

from flwr.supernode.cli import flower_supernode

from jaxunlearn.federated.flower.processes import end_with_parent

if __name__ == "__main__":
    end_with_parent(lambda: os.kill(os.getpid(), signal.SIGTERM))
    flower_supernode()
