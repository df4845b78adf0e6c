"""Federated training, and class removal by TF-IDF channel pruning (Wang et al., 2022)."""

from jaxunlearn.federated.client.statistics import client_statistics
from jaxunlearn.federated.client.training import client_update
from jaxunlearn.federated.messages import Statistics, Update
from jaxunlearn.federated.methods.baselines import Pooled, Retrain
from jaxunlearn.federated.methods.class_pruning import ClassPruning
from jaxunlearn.federated.model import FederatedModel
from jaxunlearn.federated.partitions import partition
from jaxunlearn.federated.server.aggregation import aggregate
from jaxunlearn.federated.server.pruning import prune, tf_idf
from jaxunlearn.federated.simulation import train

__all__ = [
    "ClassPruning",
    "FederatedModel",
    "Pooled",
    "Retrain",
    "Statistics",
    "Update",
    "aggregate",
    "client_statistics",
    "client_update",
    "partition",
    "prune",
    "tf_idf",
    "train",
]
