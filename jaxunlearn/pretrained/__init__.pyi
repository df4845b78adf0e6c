from .encoder import Encoder as Encoder, load as load
