from .ledger import Receipt as Receipt
from .predictions import Predictions as Predictions
from .requests.preview import Preview as Preview
from .store import Store as Store, fit as fit
