from .encoder import Encoder as Encoder, load as load
from .heads.fitting import Refit as Refit, fit as fit
from .heads.model import HeadModel as HeadModel
from .tuned.opening import classifier as classifier
from .tuned.saving import save as save
