from .idx import read_idx as read_idx
from .npz import read_npz as read_npz
from .parquet import read_parquet as read_parquet
from .tfds import load as load
