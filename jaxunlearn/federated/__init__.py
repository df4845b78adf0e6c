"""Federated training, and class removal by TF-IDF channel pruning (Wang et al., 2022)."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
