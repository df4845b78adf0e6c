"""Federated training and class removal between real processes, on Flower. Needs the "flower" extra."""

import os

from jaxunlearn.core.extras import require_extra

# `Server` and `Client.join` never reach Flower's code that reports or looks for updates. Its own launchers do, and
# it reads the first of these once, on import.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
require_extra("flwr", "flower")

from jaxunlearn.federated.flower.client import Client  # noqa: E402
from jaxunlearn.federated.flower.server import Server  # noqa: E402
from jaxunlearn.federated.flower.strategies import Forgetting, Training  # noqa: E402

__all__ = ["Client", "Forgetting", "Server", "Training"]
