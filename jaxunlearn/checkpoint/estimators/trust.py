"""Which classes and functions a checkpoint may name, beyond those that skops trusts."""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from jaxunlearn.checkpoint.estimators.packing import Packed
from jaxunlearn.checkpoint.estimators.state import held_by, is_named, name_of

# None of these runs code or opens a file that its state names. The trees' indices are checked in `bounds.py`.
_VETTED = {
    "builtins": "bool bytes complex dict float int list object range set str tuple abs len max min sum",
    "collections": "Counter OrderedDict defaultdict",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "functools": "partial",
    "numpy": "dtype number integer floating inexact array asarray ravel reshape squeeze clip round nan_to_num "
    "mean median average std var sum max min nanmean nanmedian",
    "scipy.sparse._csr": "csr_matrix csr_array",
    "scipy.sparse._csc": "csc_matrix csc_array",
    "scipy.sparse._coo": "coo_matrix coo_array",
    "scipy.sparse._dia": "dia_matrix dia_array",
    "sklearn._loss.loss": "HalfTweedieLoss HalfTweedieLossIdentity",
    "sklearn.calibration": "_CalibratedClassifier _SigmoidCalibration _TemperatureScaling",
    "sklearn.compose._column_transformer": "make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "sklearn.gaussian_process._gpc": "_BinaryGaussianProcessClassifierLaplace",
    "sklearn.impute._iterative": "IterativeImputer _ImputerTriplet",
    "sklearn.metrics._dist_metrics": "EuclideanDistance64 ManhattanDistance64 ChebyshevDistance64 MinkowskiDistance64",
    "sklearn.metrics._scorer": "_Scorer _PassthroughScorer _MultimetricScorer _CurveScorer",
    "sklearn.model_selection._search_successive_halving": "HalvingGridSearchCV HalvingRandomSearchCV",
    "sklearn.multiclass": "_ConstantPredictor",
    "sklearn.neighbors._ball_tree": "BallTree",
    "sklearn.neighbors._kd_tree": "KDTree",
    "sklearn.neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
    "sklearn.tree._tree": "Tree",
    "sklearn.utils._bunch": "Bunch",
    "sklearn.utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
    "sklearn.utils.validation": "check_array",
}


def untrusted(names: Iterable[str], trusted: Any) -> list[str]:
    """Those that are neither vetted nor vouched for by `trusted`, which is as `restore_estimator` takes it."""
    given = list(trusted) if isinstance(trusted, list | tuple | set | frozenset) else [trusted]
    held = [part if is_named(part) else type(part) for item in given for part in held_by(item)]
    allowed = _vetted() | {item for item in given if isinstance(item, str)} | set(map(name_of, held))
    allowed |= {name for item in given for part in held_by(item) for name in _method_names(part)}
    # An estimator's package vouches for its own classes, such as the Booster in a fitted XGBClassifier.
    packages = {_package(name_of(code)) for code in held if isinstance(code, type) and hasattr(code, "fit")}
    packages -= {"sklearn", "jaxunlearn"}
    return [name for name in names if name not in allowed and not (_package(name) in packages and _is_class(name))]


def found(name: str) -> Any:
    """What goes by this name in a module that is already imported, or None."""
    module, _, member = name.rpartition(".")
    return getattr(sys.modules.get(module), member, None)


def _package(name: str) -> str:
    return name.partition(".")[0]


def _is_class(name: str) -> bool:
    """One that is defined there, not merely imported."""
    return isinstance(code := found(name), type) and name_of(code) == name


def _method_names(part: Any) -> list[str]:
    is_method = hasattr(part, "__self__") and hasattr(part, "__func__")
    return [f"{name_of(type(part.__self__))}.{part.__func__.__name__}"] if is_method else []


@cache
def _vetted() -> frozenset[str]:
    from sklearn import feature_selection, metrics, model_selection
    from sklearn.gaussian_process import kernels

    def members(module: Any) -> list[Any]:
        return [member for name, member in vars(module).items() if not name.startswith("_") and is_named(member)]

    scores = [code for code in members(metrics) if code.__name__.endswith(("_score", "_error", "_loss", "_deviance"))]
    scores += [metrics.matthews_corrcoef, feature_selection.chi2]
    scores += [code for code in members(feature_selection) if code.__name__.endswith(("_classif", "_regression"))]
    splitters = [code for code in members(model_selection) if hasattr(code, "get_n_splits")]
    covariances = [code for code in members(kernels) if isinstance(code, type) and issubclass(code, kernels.Kernel)]
    listed = {f"{module}.{name}" for module, names in _VETTED.items() for name in names.split()}
    return frozenset(listed | set(map(name_of, [Packed, np.ndarray, *scores, *splitters, *covariances])))
