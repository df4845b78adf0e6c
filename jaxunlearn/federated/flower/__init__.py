"""Federated training and forgetting between real machines, on Flower's SuperLink. Needs the "flower" extra."""

import os

import lazy_loader

from jaxunlearn.core.extras import require_extra

# For Flower's own launchers, should this process call one. It reads the first of these once, on import.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
require_extra("flwr", "flower")

# On first use, so that a SuperLink or a SuperNode starts without JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
