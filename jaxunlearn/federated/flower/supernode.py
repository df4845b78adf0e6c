"""`flower-supernode`, which signs off with its SuperLink when its parent ends."""

import os
import signal
import traceback

from flwr.supernode.cli import flower_supernode

from jaxunlearn.federated.flower.processes import end_with_parent

if __name__ == "__main__":
    end_with_parent(lambda: os.kill(os.getpid(), signal.SIGTERM))
    try:
        flower_supernode()
    except Exception:
        traceback.print_exc()
    finally:
        # Once it has lost its SuperLink it returns, but its web server's thread would keep the process alive.
        os._exit(0)
