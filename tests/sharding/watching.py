"""Ways to catch weights being brought together: in a compiled program, in a live array, or on the host."""

import gc
import math
import os
import re
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import jax
import numpy as np

# XLA writes each program here as it runs it: after partitioning, so with the shapes that one device sees.
DUMPS = Path(re.search(r"--xla_dump_to=(\S+)", os.environ["XLA_FLAGS"])[1])
_HANDLES_WEIGHTS = re.compile(
    r"jaxunlearn/(training/loop|curvature/solvers|deep/(search|problem|grad|sampled|\w+_order))"
)


@contextmanager
def never_whole(*shapes):
    """Fail if the block makes an array with as many values as a leaf of one of these shapes, or as all of them."""
    sizes = {*map(math.prod, shapes), sum(map(math.prod, shapes))}
    earlier, held = set(DUMPS.glob("*after_optimizations.txt")), jax.live_arrays()
    known = {shard.data.unsafe_buffer_pointer() for each in held if each.size in sizes for shard in _shards(each)}
    array_type = type(jax.numpy.zeros(1))
    to_host, wait = array_type._value.fget, jax.block_until_ready

    def watched(array):
        assert array.size not in sizes, f"the host got an array of shape {array.shape}"
        return to_host(array)

    def look(tree=None):
        for shard in (shard for each in jax.live_arrays() if each.size in sizes for shard in _shards(each)):
            is_new = shard.data.unsafe_buffer_pointer() not in known
            assert not (is_new and shard.data.size in sizes), f"a device holds an array of shape {shard.data.shape}"
        return wait(tree)

    # The library waits after each chunk of steps and each product, which is when we look.
    with mock.patch.object(array_type, "_value", property(watched)), mock.patch.object(jax, "block_until_ready", look):
        yield
        look()
    for path in set(DUMPS.glob("*after_optimizations.txt")) - earlier:
        for shape in set(re.findall(r"\b(?:[a-z]+\d+|pred)\[([\d,]+)\]", path.read_text())):
            assert math.prod(map(int, shape.split(","))) not in sizes, f"{path.name} has an array of shape [{shape}]"


def most_copies(shape, work):
    """The most float32 arrays of that shape that `work` keeps at once, counted at each line that handles weights."""

    def count():
        found = (each for each in jax.live_arrays() if each.shape == shape and each.dtype == np.float32)
        return len({shard.data.unsafe_buffer_pointer() for each in found for shard in _shards(each)[:1]})

    def traced(frame, event, argument):
        counts.append(count())
        return traced

    gc.collect()
    counts, earlier = [count()], sys.gettrace()
    sys.settrace(lambda frame, *_: traced if _HANDLES_WEIGHTS.search(frame.f_code.co_filename) else None)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return max(counts) - counts[0]


def _shards(array):
    return [] if array.is_deleted() else array.addressable_shards
