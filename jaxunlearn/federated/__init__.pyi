from .client.statistics import client_statistics as client_statistics
from .client.training import client_update as client_update
from .messages import Statistics as Statistics, Update as Update
from .methods.baselines import Pooled as Pooled, Retrain as Retrain
from .methods.class_pruning import ClassPruning as ClassPruning
from .methods.restart import Restart as Restart
from .model import FederatedModel as FederatedModel
from .partitions import partition as partition
from .server.aggregation import aggregate as aggregate
from .server.pruning import prune as prune, tf_idf as tf_idf
from .simulation import train as train
