"""A kind of model written outside the package, with an exact method of its own: the nearest class mean."""

import dataclasses
import tempfile
from typing import Any, ClassVar

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxunlearn as ju


def closeness(params: Any, state: Any, x: jax.Array, key: Any, train: bool) -> tuple[jax.Array, Any]:
    distances = ((x[:, None] - params["means"]) ** 2).sum(axis=-1)
    return jax.numpy.where(params["present"], -distances, -1e9), state


def means_of(data: ju.Dataset, classes: Any) -> dict[str, np.ndarray]:
    rows = [data.x[data.y == label] for label in classes]
    means = [own.sum(axis=0) / max(len(own), 1) for own in rows]
    return {"means": np.float32(means), "present": np.array([len(own) > 0 for own in rows])}


class NearestMean(ju.Model):
    kind: ClassVar[str] = "nearest mean"
    is_network: ClassVar[bool] = False

    def default_method(self, change: ju.Change | None = None) -> ju.Method:
        return Recount()

    def alternatives(self, change: ju.Change | None) -> str:
        return "Recount()"

    def verify(self, unlearned: ju.Model, change: ju.Change, context: ju.Context | None) -> ju.Verification:
        fresh = fit(change.after)
        alike = type(unlearned) is NearestMean and unlearned.forward is closeness
        same = alike and jax.tree.all(jax.tree.map(np.array_equal, unlearned.params, fresh.params))
        return ju.Verification(same, f"The class means {'are' if same else 'are not'} those of the remaining rows.")


def fit(data: ju.Dataset, seed: int = 0) -> NearestMean:
    loss = optax.softmax_cross_entropy_with_integer_labels
    return NearestMean(params=means_of(data, range(10)), state={}, loss=loss, forward=closeness).trained_on(data)


@dataclasses.dataclass(frozen=True)
class Recount:
    """Work out again the means of just those classes that the request touches."""

    needs = frozenset({"all_rows"})

    def check(self, model: ju.Model, change: ju.Change) -> None:
        if not isinstance(model, NearestMean):
            raise ju.UnsupportedError(f"Recount serves only a NearestMean. Use {model.alternatives(change)}.")

    def apply(self, model: NearestMean, change: ju.Change, context: ju.Context) -> ju.Outcome:
        touched = np.union1d(change.forget.y, change.replacement.y)
        params = jax.tree.map(np.array, model.params)
        for name, values in means_of(change.after, touched).items():
            params[name][touched] = values
        return ju.Outcome(model.replace(params=params), guarantee=ju.Guarantee("exact", tolerance=0), status="ok")


if __name__ == "__main__":
    data = ju.Dataset(*load_digits(return_X_y=True))
    result = ju.unlearn(fit(data), data, ju.Request.rows([0, 1, 2]))
    assert fit(data).verify(result.model, ju.Request.rows([0, 1, 2]).resolve(data), None).holds
    with tempfile.TemporaryDirectory() as folder:
        ju.save(result.model, folder)
        print(result, ju.load(folder, like=result.model), sep="\n")
