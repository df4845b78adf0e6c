"""Federated training, and class removal by TF-IDF channel pruning (Wang et al., 2022)."""

from jaxunlearn.federated.aggregation import aggregate
from jaxunlearn.federated.baselines import Pooled, Retrain
from jaxunlearn.federated.class_pruning import ClassPruning
from jaxunlearn.federated.local import client_update
from jaxunlearn.federated.messages import Statistics, Update
from jaxunlearn.federated.model import FederatedModel
from jaxunlearn.federated.partitions import partition
from jaxunlearn.federated.pruning import prune, tf_idf
from jaxunlearn.federated.simulation import train
from jaxunlearn.federated.survey import client_statistics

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
