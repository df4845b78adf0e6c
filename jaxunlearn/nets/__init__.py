"""Ready-made Flax networks, as `Model`s. Images are NHWC, and integer images are taken to run from 0 to 255."""

from jaxunlearn.nets.convolution import convolution
from jaxunlearn.nets.perceptron import mlp
from jaxunlearn.nets.plain import cnn, vgg
from jaxunlearn.nets.recurrent import lstm
from jaxunlearn.nets.residual import cifar_resnet, resnet18

__all__ = ["cifar_resnet", "cnn", "convolution", "lstm", "mlp", "resnet18", "vgg"]
