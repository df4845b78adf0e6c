"""The kinds of `[model]`. A new kind is a Section with the members that these share, added to `ModelKind`.

`trainers` gives two: one for models that are unlearned from, which are the original and the shadows, and one for the
retrain and the references, which never are. They get the rows that `prepared` gives or, for a pretrained encoder,
`embedded`.
"""

from typing import Annotated, TypeAlias

from pydantic import Field

from jaxunlearn.experiment.config.models.federated import Federated
from jaxunlearn.experiment.config.models.linear import Linear
from jaxunlearn.experiment.config.models.network import Network
from jaxunlearn.experiment.config.models.pretrained import Pretrained
from jaxunlearn.experiment.config.models.sisa import Sisa

ModelKind: TypeAlias = Annotated[Linear | Network | Federated | Sisa | Pretrained, Field(discriminator="kind")]
