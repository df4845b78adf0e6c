"""PyTorch's two ways of resampling: antialiased on 8-bit images, and plain bicubic on position embeddings."""

from functools import lru_cache

import numpy as np
from scipy import sparse

# Lines that are filtered at once, so that their 32-bit copy stays in the processor's cache.
_BAND = 64


def resized(pixels: np.ndarray, size: tuple[int, int], kept: tuple[range, range], cubic: bool) -> np.ndarray:
    """The `kept` rows and columns of an RGB image resized to `size`, with the bits of torchvision's resize on a CPU.

    Pillow has the same filters but finer weights. Some of its pixels differ by a grey level, which moves features
    by a hundred times more than rounding does.
    """
    (down, down_bits), (across, across_bits) = (
        _taps(old, new, part, cubic) for old, new, part in zip(pixels.shape, size, kept, strict=False)
    )
    narrow = np.zeros((len(pixels), 3 * len(kept[1])), np.int32)
    for start in range(down.indices.min(), down.indices.max() + 1, _BAND):
        band = pixels[start : start + _BAND]
        columns = band.reshape(len(band), -1).T.astype(np.int32, order="C").reshape(band.shape[1], -1)
        narrow[start : start + _BAND] = _rounded(across @ columns, across_bits).reshape(-1, len(band)).T
    return _rounded(down @ narrow, down_bits).astype(np.uint8).reshape(len(kept[0]), -1, 3)


def bicubic(old: int, new: int) -> np.ndarray:
    """The (new, old) matrix of `torch.nn.functional.interpolate(mode="bicubic")`, which repeats the edges."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    sources = np.floor(centres).astype(int) + np.arange(-1, 3)
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], sources.clip(0, old - 1)), _keys(sources - centres, -0.75))
    return matrix


@lru_cache(256)
def _taps(old: int, new: int, kept: range, cubic: bool) -> tuple[sparse.csr_array, int]:
    """One axis's weights in fixed point, and the bits after their point: as many as leave the largest in an int16."""
    stretch = max(old / new, 1)
    reach = stretch * (2 if cubic else 1)
    centres = old / new * (np.arange(new)[:, None] + 0.5)
    sources = (centres - reach + 0.5).astype(int).clip(0) + np.arange(2 * int(np.ceil(reach)) + 1)
    distances = (sources - centres + 0.5) * (1 / stretch)
    weights = _keys(distances, -0.5) if cubic else (1 - np.abs(distances)).clip(0)
    weights *= sources < np.minimum((centres + reach + 0.5).astype(int), old)
    weights /= weights.sum(1, keepdims=True)
    bits = next((bits for bits in range(22) if weights.max() * 2 ** (bits + 1) + 0.5 >= 2**15), 22)
    whole = np.trunc(weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)[kept]
    used = np.nonzero(whole)
    return sparse.csr_array((whole[used], (used[0], sources[kept][used])), (len(kept), old)), bits


def _keys(distances: np.ndarray, a: float) -> np.ndarray:
    """The cubic kernel of Keys (1981)."""
    x = np.abs(distances)
    return np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, (x < 2) * a * (((x - 5) * x + 8) * x - 4))


def _rounded(sums: np.ndarray, bits: int) -> np.ndarray:
    sums += 1 << (bits - 1)
    sums >>= bits
    return sums.clip(0, 255, out=sums)
