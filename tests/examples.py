"""Seeded example problems for any registered operator, and devices that exist only as descriptions."""

import math
import os
import random
from collections import Counter
from dataclasses import replace

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st

from kernwright.algorithms.variants import ALGORITHM, Variants
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.tensor import TensorSpec, dense_strides

_LIMITS = {"memory": 8 << 30, "max_buffer": 2 << 30, "cache": 1 << 20, "local_memory": 48 << 10, "max_local_size": 1024}
_GPU_FEATURES = (Feature.LOCKSTEP, Feature.FAST_LOCAL_MEMORY)
_OPENCL_FEATURES = (Feature.SIZED_INTEGERS, Feature.DRIVER_LOCAL_SIZE)

GPU = DeviceInfo(
    *("opencl", "Described GPU", "nobody", "1.0", "gpu", 16),
    **_LIMITS,
    max_vector_width=16,
    native_vector_width=1,
    features=tuple(map(str, (*_GPU_FEATURES, *_OPENCL_FEATURES))),
)
CPU = replace(
    GPU,
    name="Described CPU",
    kind="cpu",
    compute_units=4,
    native_vector_width=8,
    features=tuple(map(str, (Feature.UNALIGNED_VECTORS, *_OPENCL_FEATURES))),
)
GLES = replace(GPU, api="gles", max_vector_width=4, features=tuple(map(str, _GPU_FEATURES)), max_groups=65535)
#: The first multiplies the number of sampled cases, and the second varies them.
DEPTH, SEED = float(os.environ.get("KERNWRIGHT_TEST_DEPTH", 1)), int(os.environ.get("KERNWRIGHT_TEST_SEED", 0))


def as_gpu(info):
    """Lets a CPU run the kernels that a GPU would get: aligned accesses, words for narrow types, local memory."""
    kept = [feature for feature in info.features if feature not in (Feature.UNALIGNED_VECTORS, *_GPU_FEATURES)]
    # Mesa 22's rusticl counts each local array twice against its 32 KB.
    room = (16 if "rusticl" in info.driver else 32) << 10
    return replace(info, features=(*kept, *map(str, _GPU_FEATURES)), native_vector_width=1, local_memory=room)


def examples(count):
    """Seeded Hypothesis settings."""
    chosen = settings(
        max_examples=max(1, round(count * DEPTH)),
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(SEED)(chosen(test))


def picker(data):
    """Hypothesis favours the first and simplest values. A generator that it seeds spreads a few examples evenly."""
    generator = data.draw(st.randoms(use_true_random=True))
    return lambda values: generator.choice(list(values))


def example_problem(op, pick):
    """A small call, with some of its tensors as views and some as constants."""
    problem = op.problem(**op.example(pick))
    constants = tuple(name for name in op.packable if name in problem.inputs and pick((False, True)))
    if pick((False, False, True)):
        inputs = {name: _view(spec, pick) for name, spec in problem.inputs.items()}
        problem = replace(problem, inputs=inputs, output=_view(problem.output, pick))
    return replace(problem, constants=constants)


def example_config(variants, pick):
    """Picks the algorithm first, so that one with few configs is tried as often as the others."""
    configs = variants.configs()
    algorithm = pick(sorted({config.get(ALGORITHM, "") for config in configs}))
    return pick([config for config in configs if config.get(ALGORITHM, "") == algorithm])


def each_algorithm(op, info, count=1):
    """Problems and configs that take every algorithm of an operator this many times, the rarely applicable too."""
    taken, generator = Counter(), random.Random(SEED)
    count = math.ceil(count * DEPTH)

    def pick(values):
        return generator.choice(list(values))

    for _ in range(60 + 20 * count):
        problem = example_problem(op, pick)
        variants = Variants(problem, info)
        for name in [guess[ALGORITHM] for guess in variants.starting_points() if taken[guess[ALGORITHM]] < count][-1:]:
            taken[name] += 1
            yield variants, pick([config for config in variants.configs() if config[ALGORITHM] == name])


def _view(spec, pick):
    kind = pick(("dense", "offset", "padded", "stepped", "reversed", "fortran"))
    strides = list(dense_strides(spec.shape))
    if kind == "padded":
        strides = dense_strides([extent + pick((0, 1, 4)) for extent in spec.shape])
    elif kind == "fortran":
        strides = dense_strides(spec.shape[::-1])[::-1]
    elif kind == "stepped":
        strides = [2 * stride for stride in strides]
    elif kind == "reversed" and strides:
        strides[pick(range(spec.ndim))] *= -1
    return TensorSpec(spec.shape, spec.dtype, strides, 16 if kind in ("dense", "padded") else spec.itemsize)
