"""Image data sets, each read into a `Dataset` of uint8 NHWC images. The other readers here serve configs only."""

from jaxunlearn.datasets.idx import read_idx
from jaxunlearn.datasets.npz import read_npz
from jaxunlearn.datasets.parquet import read_parquet
from jaxunlearn.datasets.tfds import load

__all__ = ["load", "read_idx", "read_npz", "read_parquet"]
