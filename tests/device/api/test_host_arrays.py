"""Calls on NumPy arrays, and on whatever else NumPy takes."""

import tracemalloc

import numpy as np
import pytest

import kernwright
from kernwright import InvalidArgumentError, TensorSpec, ops
from tests.calls import CALLS, IMAGE, assert_right, sample, values

pytestmark = pytest.mark.usefixtures("device")


def holding(view, array):
    view[...] = array
    return view


VIEWS = {
    "offset": lambda a: holding(np.zeros(a.size + 1, a.dtype)[1:].reshape(a.shape), a),
    "stepped": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "fortran": lambda a: np.array(a, order="F"),
    "odd address": lambda a: holding(np.zeros(a.nbytes + 1, np.uint8)[1:].view(a.dtype).reshape(a.shape), a),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.thorough
def test_views_give_what_their_copies_give(name):
    operator, tensors, params = sample(name)
    expected = operator(*tensors, **params)
    assert_right(expected, operator, tensors, params)
    for view in VIEWS.values():
        out = view(np.zeros_like(expected))
        assert operator(*map(view, tensors), **params, out=out) is out
        np.testing.assert_array_equal(out, expected)


def test_out_is_written_only_where_it_lies():
    x, around = values(IMAGE), np.zeros((4, 16, 3, 6), np.float32)
    for part in (around[1:3, :, :, 1::2], around.reshape(-1)[5 : 5 + x.size].reshape(2, 16, 3, 3)):
        assert_right(ops.reorg(x, stride=2, out=part), ops.reorg, [x], {"stride": 2})
        part[...] = 0
        assert not around.any()


def test_read_only_broadcast_and_byte_swapped_inputs():
    x = np.broadcast_to(values(IMAGE[1:]), IMAGE)
    frozen = np.frombuffer(x.tobytes(), np.float32).reshape(IMAGE)
    for given in (x, frozen, x.astype(">f4")):
        assert_right(ops.reorg(given, stride=2), ops.reorg, [x], {"stride": 2})


def test_nested_lists():
    assert ops.interleave4x4([[True, False], [False, True]]).tolist() == [[1, 0, 0, 0, 0, 1, 0, 0]]


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    operator, tensors, params = sample("depthwise_conv2d")
    given = [torch.from_numpy(tensor) for tensor in tensors]
    assert_right(operator(*given, padding=torch.tensor([1, 1])), operator, tensors, params)
    out = torch.zeros(IMAGE).to(memory_format=torch.channels_last)
    assert operator(*given, padding=(torch.tensor(1), 1), out=out) is out
    assert_right(out.numpy(), operator, tensors, params)
    with pytest.raises(InvalidArgumentError, match=r"out is .*detach"):
        operator(*given, **params, out=out.requires_grad_())


@pytest.mark.parametrize(("name", "position"), [("batch_norm", 0), ("gemm", 2)])
def test_in_place_where_it_is_safe(name, position):
    operator, tensors, params = sample(name)
    given = [tensor.copy() for tensor in tensors]
    assert_right(operator(*given, **params, out=given[position]), operator, tensors, params)


@pytest.mark.parametrize("name", CALLS)
def test_an_out_that_overlaps_an_input_is_refused(name):
    operator, tensors, params = sample(name)
    output, memory = kernwright.describe(operator, *tensors, **params).output, np.ones(1000, np.float32)
    for position, (argument, shape) in enumerate(CALLS[name][0].items()):
        inside = memory.view(tensors[position].dtype)[1 : 1 + np.prod(shape)].reshape(shape)
        given = [*tensors[:position], inside, *tensors[position + 1 :]]
        with pytest.raises(InvalidArgumentError, match=f"out overlaps {argument} "):
            operator(*given, **params, out=memory[: output.size].reshape(output.shape))
    assert (memory == 1).all()


def test_interleaved_views_do_not_overlap():
    operator, tensors, params = sample("lrn")
    pairs = np.stack([tensors[0]] * 2, axis=-1)
    assert_right(operator(pairs[..., 0], **params, out=pairs[..., 1]), operator, tensors, params)


def test_an_out_that_cannot_be_written_is_refused():
    operator, tensors, params = sample("lrn")
    operator(*tensors, **params)
    repeated = np.lib.stride_tricks.as_strided(np.zeros(IMAGE, "f4"), strides=(0, 144, 24, 4))
    frozen = np.broadcast_to(np.zeros(IMAGE, "f4"), IMAGE)
    wrong = [np.zeros(IMAGE, ">f4"), np.zeros(IMAGE), np.zeros(3, "f4"), [], kernwright.constant(tensors[0])]
    for out in (repeated, frozen, TensorSpec(IMAGE), *wrong):
        with pytest.raises(InvalidArgumentError, match=r"\bout is"):
            operator(*tensors, **params, out=out)


@pytest.mark.parametrize("name", CALLS)
def test_empty_tensors_give_empty_results(device, name):
    operator, tensors, params = sample(name)
    alike = len(tensors) == 1 or name == "concat"
    per_item = [argument in ("x", "a", "c", "residual", "q", "k", "v") or alike for argument in CALLS[name][0]]
    tensors = [tensor[:0] if cut else tensor for tensor, cut in zip(tensors, per_item, strict=True)]
    result = operator(*tensors, **params)
    assert (result.size, result.dtype) == (0, np.float32)
    assert result.shape == kernwright.describe(operator, *tensors, **params).output.shape
    assert operator(*tensors, **params, out=result) is result
    assert operator(*map(device.to_device, tensors), **params).get().shape == result.shape


def test_empty_inputs_can_give_a_full_result():
    c = values((3, 4))
    np.testing.assert_array_equal(ops.gemm(values((3, 0)), values((0, 4)), c, beta=2), 2 * c)
    padded = ops.space_to_batch(np.zeros((1, 1, 0, 2), np.uint8), block=2, padding=(1, 0), zero_point=7)
    assert padded.tolist() == [[[[7]]]] * 4


def test_a_tensor_too_large_for_the_device_is_refused_before_it_is_copied(device):
    huge = np.broadcast_to(np.float32(1), (1 << 20, 4, 512, 512))
    for attempt in (lambda: ops.lrn(huge), lambda: device.to_device(huge), lambda: device.empty(huge.shape)):
        with pytest.raises(ValueError, match="too large"):
            attempt()


def test_a_cpu_device_works_on_the_arrays_where_they_are(opencl, monkeypatch):
    if opencl.info.kind != "cpu":
        pytest.skip("only a CPU is sure to share the host's memory")
    x, out = values((1, 16, 128, 128)), np.empty((1, 64, 64, 64), np.float32)
    ops.reorg(x, stride=2)
    for allocation in ("upload", "allocate", "allocate_result"):
        monkeypatch.setattr(opencl, allocation, None)
    tracemalloc.start()
    ops.reorg(x, stride=2, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10
    assert_right(out, ops.reorg, [x], {"stride": 2})


def test_a_device_with_memory_of_its_own_gets_copies(device, monkeypatch):
    monkeypatch.setattr(device, "borrow", lambda host, writable: None)
    operator, tensors, params = sample("batch_norm")
    for out in (None, VIEWS["stepped"](np.zeros(IMAGE, np.float32))):
        assert_right(operator(*tensors, **params, out=out), operator, tensors, params)


def test_a_user_s_kernel_gets_memory_aligned_as_opencl_promises(opencl):
    remainder = kernwright.custom_op(
        "remainder",
        template="""kernel void remainder_of(global const float *x, global float *y) {
            y[get_global_id(0)] = (size_t)x % 64 + (size_t)y % 64;
        }""",
        knobs={},
        grid=lambda x: (x.size,),
        reference=lambda x: 0 * x,
    )
    x, out = (VIEWS["offset"](np.ones(16, np.float32)) for _ in range(2))
    assert not remainder(x, out=out).any()
