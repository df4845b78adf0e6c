"""Fast, audited machine unlearning in JAX."""

import lazy_loader

from jaxunlearn import families as families

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so that the command line can answer without starting JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
