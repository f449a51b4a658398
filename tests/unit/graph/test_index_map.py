import math
import random

import numpy as np
import pytest

from kernwright.graph.index_map import IndexMap, common_shape


def random_view(shape, rng):
    """A view of a dense tensor, as a map and as NumPy makes it."""
    view, array = IndexMap.dense(shape), np.arange(math.prod(shape)).reshape(shape)
    axis, order = rng.randrange(len(shape)), rng.sample(range(len(shape)), len(shape))
    kind = rng.choice(("cut", "permute", "expand", "reshape"))
    if kind == "cut":
        part = range(shape[axis])[
            rng.choice((slice(None, None, 2), slice(None, None, -1), slice(shape[axis] // 2, None)))
        ]
        return view.cut(axis, part), array.take(part, axis)
    if kind == "permute":
        return view.permuted(order), array.transpose(order)
    if kind == "expand":
        return view.expanded((2, *shape)), np.broadcast_to(array, (2, *shape))
    first = rng.choice([own for own in range(1, array.size + 1) if array.size % own == 0])
    return IndexMap.dense((first, array.size // first)), array.reshape(first, -1)


@pytest.mark.parametrize("seed", range(4))
def test_maps_compose_and_invert_as_numpy_does(seed):
    rng, flat, composed = random.Random(seed), np.arange(4 * 6 * 6), 0
    for _ in range(200):
        own, positions = IndexMap.dense((4, 6, 6)), flat.reshape(4, 6, 6)
        for _ in range(5):
            view, picked = random_view(own.shape, rng)
            if (later := own.seen_through(view)) is None:
                break
            own, positions, composed = later, positions.ravel()[picked], composed + 1
            np.testing.assert_array_equal(own.take(flat), positions, strict=True)
        if back := own.inverse():
            np.testing.assert_array_equal(back.take(positions.ravel()).ravel(), np.arange(positions.size))
        assert own.reshaped(common_shape([own])).is_plain
    assert composed > 700
