"""What a model records of its past."""

from typing import Literal, NamedTuple, TypeAlias

from jaxunlearn.core.data.batches import Columns
from jaxunlearn.core.data.dataset import Fingerprint
from jaxunlearn.core.data.schema import Names, Schema
from jaxunlearn.core.guarantee import Guarantee

Status: TypeAlias = Literal["ok", "unchecked", "target_not_reached", "utility_lost"]
FAILURES: tuple[Status, ...] = ("target_not_reached", "utility_lost")


class History(NamedTuple):
    """A model's training rows and the requests since. It is saved with the model.

    Attributes:
        stamp: A hash of the weights for which the guarantee was given.
        failure: The status of the first request since training that failed.
        trained_names: The names of the columns of x and y at training. `schema` may learn them later, from a request.
        tracked: False if the model came out of a JAX transformation, which does not know its earlier requests.
    """

    trained_on: Fingerprint | None = None
    revoked: Columns = ()
    guarantee: Guarantee | None = None
    schema: Schema = Schema()
    stamp: bytes | None = None
    failure: Status | None = None
    trained_names: tuple[Names, Names] = (None, None)
    tracked: bool = True

    def reading(self, schema: Schema) -> "History":
        """Of a model that was trained on rows of this schema."""
        return self._replace(schema=schema, trained_names=(schema.x, schema.y))

    def untracked(self) -> "History":
        """Only what decides how the model reads its inputs."""
        return History(revoked=self.revoked, tracked=False).reading(Schema(*self.trained_names))
