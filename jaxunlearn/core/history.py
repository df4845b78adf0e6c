"""What a model records of its past."""

from typing import Any, Literal, NamedTuple, TypeAlias

from jaxunlearn.core import shards
from jaxunlearn.core.data.batches import Columns
from jaxunlearn.core.data.fingerprint import Fingerprint
from jaxunlearn.core.data.hashing import hash_weights
from jaxunlearn.core.data.schema import Names, Schema
from jaxunlearn.core.guarantee import EMPIRICAL, Guarantee

Status: TypeAlias = Literal["ok", "unchecked", "target_not_reached", "utility_lost"]
FAILURES: tuple[Status, ...] = ("target_not_reached", "utility_lost")
# A fine-tuning of which only the fact is kept.
UNKNOWN_ROWS = Fingerprint(0, 0)


class Drift(NamedTuple):
    """How far requests have raised a language model's loss on unseen text, in nats a token, with standard errors.

    Attributes:
        texts: A hash of the validation passages that were last held out.
        losses: On the first of those, of the earliest model that was scored on them.
        earlier_rise, earlier_error: From before the first request up to that model.
        rise, error: From before the first request up to now.
        requests: How many that covers.
    """

    texts: str
    losses: tuple[float, ...]
    earlier_rise: float
    earlier_error: float
    rise: float
    error: float
    requests: int


class History(NamedTuple):
    """A model's training rows and the requests since. It is saved with the model.

    Attributes:
        outline: Stands in for `trained_on` if the model came without one, and its source has not been read in full.
        stamp: A hash of the weights for which the guarantee was given.
        failure: The status of the first request since training that failed.
        trained_names: The names of the columns of x and y at training. `schema` may learn them later, from a request.
        tracked: False if the model came out of a JAX transformation, which does not know its earlier requests.
        earlier: For a language model, the rows that it was fine-tuned on besides `trained_on`.
    """

    trained_on: Fingerprint | None = None
    revoked: Columns = ()
    guarantee: Guarantee | None = None
    schema: Schema = Schema()
    stamp: bytes | None = None
    failure: Status | None = None
    trained_names: tuple[Names, Names] = (None, None)
    tracked: bool = True
    outline: Fingerprint | None = None
    earlier: tuple[Fingerprint, ...] = ()
    drift: Drift | None = None

    def reading(self, schema: Schema) -> "History":
        """Of a model that was trained on rows of this schema."""
        return self._replace(schema=schema, trained_names=(schema.x, schema.y))

    @property
    def tunings(self) -> tuple[Fingerprint, ...]:
        """The rows of each of a language model's fine-tunings that are known, in order."""
        return self.earlier if self.trained_on is None else (*self.earlier, self.trained_on)

    def untracked(self) -> "History":
        """Only what decides how the model reads its inputs."""
        return History(revoked=self.revoked, tracked=False).reading(Schema(*self.trained_names))


def stamped(model: Any) -> Any:
    """With what it promises tied to its present weights."""
    stamp = stamp_of(model) if model.claims_guarantee else None
    return model.replace(history=model.history._replace(stamp=stamp))


def is_edited(model: Any) -> bool:
    return model.claims_guarantee and model.history.stamp != stamp_of(model)


def drift_of(model: Any) -> Drift | None:
    """It lapses with the guarantee: what other changes do to the weights is no cost of a request."""
    return model.history.drift if model.history.drift and model.guarantee else None


def stamp_of(model: Any) -> bytes:
    return hash_weights(weights := (model.params, model.state)) + shards.identities(weights)


def inherited_guarantee(model: Any) -> Guarantee | None:
    """The most that a later request can claim of the earlier ones."""
    return EMPIRICAL if is_edited(model) or not model.history.tracked else model.history.guarantee
