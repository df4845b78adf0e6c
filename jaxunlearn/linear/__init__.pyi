from .adoption import from_sklearn as from_sklearn
from .certify import Certify as Certify
from .finetune import Finetune as Finetune
from .first_order import FirstOrder as FirstOrder
from .fitting import fit as fit, gradient_residual as gradient_residual, refresh as refresh
from .model import LinearModel as LinearModel
from .newton import Newton as Newton
from .pipelines.model import PipelineModel as PipelineModel
from .second_order import SecondOrder as SecondOrder
