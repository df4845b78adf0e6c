from . import (
    audit as audit,
    curvature as curvature,
    datasets as datasets,
    deep as deep,
    federated as federated,
    linear as linear,
    lm as lm,
    nets as nets,
    objectives as objectives,
    pretrained as pretrained,
    sisa as sisa,
    store as store,
    training as training,
)
from .checkpoint.storage import load as load, save as save
from .core.data.dataset import Dataset as Dataset
from .core.data.request import Change as Change, Request as Request
from .core.errors import (
    BudgetError as BudgetError,
    ForgettingError as ForgettingError,
    InputError as InputError,
    RequestError as RequestError,
    SolverError as SolverError,
    StorageError as StorageError,
    UnlearningError as UnlearningError,
    UnsupportedError as UnsupportedError,
)
from .core.guarantee import Guarantee as Guarantee
from .core.influence import influence as influence
from .core.method import Context as Context, Method as Method, Outcome as Outcome
from .core.models.model import Model as Model
from .core.unlearn import Result as Result, unlearn as unlearn
from .core.verification import Verification as Verification
from .experiment.benchmark.sweep import benchmark as benchmark
from .training.recipe import Recipe as Recipe, train as train
from .training.retrain import Retrain as Retrain

__version__: str
