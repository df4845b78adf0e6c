"""Two-dimensional convolutions as matrix products. Images are NHWC and kernels HWIO."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Values in the patches of one chunk of images, which should stay in the processor's cache.
_CHUNK_VALUES = 2**19


class Window(NamedTuple):
    """How a kernel moves over an image."""

    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    precision: Any

    def outputs(self, x: jax.Array, kernel: jax.Array) -> tuple[int, ...]:
        """The height and width of the result."""
        return tuple(
            (x.shape[1 + axis] + sum(self.padding[axis]) - kernel.shape[axis]) // self.strides[axis] + 1
            for axis in (0, 1)
        )


def by_pixel(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """A product for each output pixel, without the taps that meet padding: on a small map, that is most of them."""

    def overlaps(axis: int, count: int) -> list[tuple[slice, slice]]:
        starts = [number * window.strides[axis] - window.padding[axis][0] for number in range(count)]
        spans = [(start, max(start, 0), min(start + kernel.shape[axis], x.shape[1 + axis])) for start in starts]
        return [(slice(low, high), slice(low - start, high - start)) for start, low, high in spans]

    height, width = window.outputs(x, kernel)
    pixels = [
        jnp.dot(
            x[:, rows, columns].reshape(len(x), -1),
            kernel[row_taps, column_taps].reshape(-1, kernel.shape[3]),
            precision=window.precision,
        )
        for rows, row_taps in overlaps(0, height)
        for columns, column_taps in overlaps(1, width)
    ]
    return jnp.concatenate(pixels, 1).reshape(len(x), height, width, -1)


def by_chunk(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """Patches times the kernel, a few images at a time. Its transpose in the kernel is a quick weight gradient."""
    (height, width), (tall, wide, inputs, outputs) = window.outputs(x, kernel), kernel.shape
    # A patch may hold only one stride's rows, if the products with the kernel's bands are then shifted and summed.
    # That moves less memory, unless there are many more outputs than inputs.
    sizes = {rows: rows * wide * inputs + -(-tall // rows) * outputs for rows in (tall, min(tall, window.strides[0]))}
    rows = min(sizes, key=sizes.__getitem__)
    bands = jnp.pad(kernel, ((0, -tall % rows), (0, 0), (0, 0), (0, 0))).reshape(-1, rows * wide * inputs, outputs)
    matrix = bands.swapaxes(0, 1).reshape(rows * wide * inputs, -1)
    product = partial(_banded, window=window, shape=(height, width, outputs), patch=(rows, wide))

    most = max(1, _CHUNK_VALUES // (height * width * sizes[rows]))
    chunks = -(-len(x) // most)
    # A count that divides the batch spares a padded copy of it.
    chunks = next((count for count in range(chunks, 2 * chunks) if len(x) % count == 0), chunks)
    if chunks == 1:
        return product(x, matrix)
    size = -(-len(x) // chunks)
    padded = jnp.pad(x, ((0, chunks * size - len(x)), (0, 0), (0, 0), (0, 0)))
    # A chunk takes every n-th image, so that a batch that is split over devices stays split.
    dealt = padded.reshape(size, chunks, *x.shape[1:]).swapaxes(0, 1)
    # Without the checkpoint, the patches of every chunk would be kept for the backward pass.
    results = lax.map(lambda chunk: jax.checkpoint(product, prevent_cse=False)(chunk, matrix), dealt)
    return results.swapaxes(0, 1).reshape(-1, height, width, outputs)[: len(x)]


def _banded(
    x: jax.Array, matrix: jax.Array, *, window: Window, shape: tuple[int, int, int], patch: tuple[int, int]
) -> jax.Array:
    (height, width, outputs), (down, across), channels = shape, window.strides, x.shape[3]
    bands = matrix.shape[1] // outputs
    positions = height + bands - 1
    (top, _), sides = window.padding
    bottom = max(0, (positions - 1) * down + patch[0] - top - x.shape[1])
    lines = jnp.pad(x, ((0, 0), (top, bottom), sides, (0, 0)))
    # With the channels merged into the width, each row of a patch is one run of memory.
    lines = lines.reshape(*lines.shape[:2], -1)
    corners = np.mgrid[:positions, :width].reshape(2, -1).T * (down, across * channels)
    patches = lax.gather(
        lines,
        corners.astype(np.int32),
        lax.GatherDimensionNumbers(offset_dims=(0, 2, 3), collapsed_slice_dims=(), start_index_map=(1, 2)),
        (len(x), patch[0], patch[1] * channels),
        mode="promise_in_bounds",
    )
    products = jnp.dot(patches.reshape(-1, len(matrix)), matrix, precision=window.precision)
    parts = jnp.split(products.reshape(len(x), positions, width, -1), bands, 3)
    return reduce(jnp.add, [part[:, band : band + height] for band, part in enumerate(parts)])
