from jaxunlearn.pretrained.encoder import Encoder as Encoder, load as load
