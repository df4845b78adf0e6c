from .client import Client as Client
from .forgetting import Forgetting as Forgetting
from .keys import make_keys as make_keys
from .link import Server as Server
from .training import Training as Training
