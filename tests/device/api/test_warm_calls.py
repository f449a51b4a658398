"""What a call remembers, and when it must not."""

import gc
import sqlite3
import weakref
from concurrent.futures import ThreadPoolExecutor

import jinja2
import numpy as np
import pytest

import kernwright
from kernwright import InvalidArgumentError, ops
from kernwright.api import calling
from kernwright.runtime.executor import Executor
from tests.calls import CALLS, IMAGE, assert_right, sample, values


def packing_kernel(a, b):
    """A gemm of several launches, with scratch, of which one packs b."""
    return kernwright.prepare(kernwright.describe(ops.gemm, a, kernwright.constant(b)), config={"algorithm": "packed"})


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments[1:]) or original(*arguments))
    return calls


@pytest.mark.parametrize("name", CALLS)
def test_a_warm_call_renders_queries_and_builds_nothing(device, monkeypatch, name):
    operator, tensors, params = sample(name)
    for place in (np.asarray, device.to_device):
        operator(*map(place, tensors), **params)
    for owner, step in (
        (jinja2.Template, "render"),
        (sqlite3, "connect"),
        (device, "launchers"),
        (calling, "prepare"),
    ):
        monkeypatch.setattr(owner, step, None)
    _, tensors, _ = sample(name, seed=1)
    assert_right(operator(*tensors, **params), operator, tensors, params)
    assert_right(operator(*map(device.to_device, tensors), **params).get(), operator, tensors, params)


def test_values_that_python_calls_equal_are_not_confused(device):
    x = values((1, 1, 1, 1))
    params = {"block": 2, "padding": (0, 1, 0, 1)}
    for zero in (0.0, -0.0):
        assert np.signbit(ops.space_to_batch(x, **params, zero_point=zero)[-1]) == np.signbit(zero)
    ops.space_to_batch(x, **params)
    for changes in ({"block": 2.0}, {"padding": (0, True, 0, 1)}, {"padding": np.array([0.0, 1, 0, 1])}):
        with pytest.raises(InvalidArgumentError):
            ops.space_to_batch(x, **{**params, **changes})


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_parameter_changed_in_place_is_seen(device, kind):
    tensors = [np.full((1, 12, 1, 1), 8, np.uint8), np.full((12, 1, 1, 1), 4, np.uint8)]
    scales = kind([0.5] * 11 + [1.0])
    params = {"input_quant": (1, 0), "weight_quant": (scales, 0), "output_quant": (1, 0)}
    assert ops.depthwise_conv2d(*tensors, **params)[0, -1] == 32
    scales[-1] = 2.0
    assert ops.depthwise_conv2d(*tensors, **params)[0, -1] == 64


def test_arrays_that_alternate_come_and_go(device):
    operator, tensors, params = sample("gemm")
    kernel = kernwright.prepare(kernwright.describe(operator, *tensors, **params))
    a, b, c = map(device.to_device, tensors)
    outs = [device.empty(a.shape) for _ in range(2)]
    for turn in range(6):
        tensors[2] = values(c.shape, turn)
        c.set(tensors[2])
        assert_right(kernel(a, b, c, out=outs[turn % 2]).get(), operator, tensors, params)
        assert_right(kernel(a, b=b, c=c).get(), operator, tensors, params)
        assert_right(kernel(a, c=b, b=c).get(), operator, [tensors[0], tensors[2], tensors[1]], params)
        # Python gives a new array the id of the one that just died.
        assert_right(kernel(a, b, device.to_device(tensors[2]), out=outs[0]).get(), operator, tensors, params)


def test_each_call_without_out_has_a_result_of_its_own(device):
    operator, (x,), params = sample("reorg")
    on_device = device.to_device(x)
    first = operator(on_device, **params)
    on_device.set(2 * x)
    np.testing.assert_array_equal(operator(on_device, **params).get(), 2 * first.get())


def test_host_arrays_beside_device_arrays_are_read_anew(device):
    operator, tensors, params = sample("gemm")
    a, out = device.to_device(tensors[0]), device.empty((6, 6))
    for _ in range(2):
        tensors[1] += 1
        assert_right(operator(a, *tensors[1:], out=out).get(), operator, tensors, params)
        assert_right(operator(*tensors, out=out).get(), operator, tensors, params)
        assert_right(operator(a, *tensors[1:], out=np.empty((6, 6), "f4")), operator, tensors, params)


def test_a_prepared_kernel_refuses_other_tensors(device):
    operator, (a, b, c), _ = sample("gemm")
    kernel = kernwright.prepare(kernwright.describe(operator, a, b))
    for place in (np.asarray, device.to_device):
        for tensors, named, message in [
            ((a,), {}, "b is None"),
            ((a, b, c), {}, "c is given"),
            ((a, b, c, c), {}, "takes the tensors a, b, c"),
            ((a, b), {"b": b}, "takes the tensors"),
            ((a, b), {"alpha": b}, "takes the tensors"),
            ((a[:5], b), {}, r"the shape of a is \(5, 6\); expected \(6, 6\)"),
            ((a, b.astype("f2")), {}, "the dtype of b is 'float16'; expected float32"),
            ((a, b), {"out": c[:5].copy()}, "the shape of out"),
        ]:
            with pytest.raises(InvalidArgumentError, match=message):
                kernel(*map(place, tensors), **{name: place(tensor) for name, tensor in named.items()})


@pytest.mark.parametrize("config", [{"vector_width": 3}, {"no_such_knob": 1}, {"algorithm": "magic"}, "fast", [1]])
def test_an_illegal_config_is_refused(device, config):
    with pytest.raises(InvalidArgumentError, match="config"):
        kernwright.prepare(kernwright.describe(ops.lrn, values(IMAGE)), config=config)


def test_a_constant_is_uploaded_and_packed_once(device, monkeypatch):
    _, (a, b, other), _ = sample("gemm")
    kernel, on_device = packing_kernel(a, b), device.to_device(a)
    constants = [(kernwright.constant(weights), weights) for weights in (b, other)]
    assert any(launch.once for launch in kernel._plan.launches)
    uploads, runs = counted(monkeypatch, device, "upload"), counted(monkeypatch, Executor, "enqueue")
    for _ in range(3):
        for constant, weights in constants:
            assert_right(kernel(on_device, constant).get(), ops.gemm, [a, weights], {})
    assert len(uploads) == 2
    assert [prepared for _, prepared, _ in runs] == [False] * 2 + [True] * 4
    assert_right(kernel(a, constants[0][0]), ops.gemm, [a, b], {})
    assert runs[-1][1]


def test_a_plain_tensor_in_a_constant_s_place_is_packed_each_time(device):
    _, (a, b, other), _ = sample("gemm")
    kernel, arrays, out = packing_kernel(a, b), [device.to_device(a), device.to_device(b)], device.empty(a.shape)
    for weights in (b, other):
        arrays[1].set(weights)
        assert_right(kernel(*arrays, out=out).get(), ops.gemm, [a, weights], {})
        assert_right(kernel(arrays[0], kernwright.constant(weights), out=out).get(), ops.gemm, [a, weights], {})


def test_no_kernel_keeps_the_caller_s_memory_alive(device):
    _, (a, b, _), _ = sample("gemm")
    kernel, host_out = packing_kernel(a, b), np.empty_like(a)
    on_device, constant, out = device.to_device(a), kernwright.constant(b), device.empty(a.shape)
    for function in (kernel, ops.gemm):
        function(a, b, out=host_out)
        function(on_device, constant, out=out)
        result = function(on_device, constant)
    device.finish()
    references = [*map(weakref.ref, (a, b, host_out, on_device, constant, constant._on(device), out, result))]
    gc.disable()
    try:
        del a, b, host_out, on_device, constant, out, result
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()
    assert not kernel._packings[device]


def test_threads_share_a_kernel_with_scratch_and_an_operator(device, switch_often):
    _, (a, b, _), _ = sample("gemm")
    kernel, constant = packing_kernel(a, b), kernwright.constant(b)

    def work(seed):
        own = values(a.shape, seed)
        on_device, out = device.to_device(own), device.empty(a.shape)
        for turn in range(100):
            function = ops.gemm if turn % 2 else kernel
            np.testing.assert_allclose(function(on_device, constant, out=out).get(), own @ b, rtol=1e-5)
            np.testing.assert_allclose(function(on_device, constant).get(), own @ b, rtol=1e-5)
            np.testing.assert_allclose(function(own, b), own @ b, rtol=1e-5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
