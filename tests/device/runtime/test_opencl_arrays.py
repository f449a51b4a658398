"""Views of pyopencl arrays, and the user's own contexts, queues and events."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest

import kernwright
from kernwright import InvalidArgumentError, ops
from tests.calls import IMAGE, assert_right, sample, values

VIEWS = {
    "offset": ((1 + np.prod(IMAGE),), lambda whole: whole[1:].reshape(IMAGE)),
    "window": ((2, 6, 7, 9), lambda whole: whole[:, 1:5, 1:, 2:8]),
    "stepped and reversed": ((2, 4, 6, 12), lambda whole: whole[:, ::-1, :, ::2]),
    "transposed": (IMAGE[::-1], lambda whole: whole.T),
}


@pytest.fixture(scope="module")
def contexts():
    """Kept from test to test, since each new context builds its kernels again."""
    return {}


@pytest.fixture
def context(opencl, contexts):
    return contexts.setdefault(opencl, cl.Context([opencl.queue.device]))


@pytest.fixture(params=["in order", "out of order"])
def queue(request, context):
    wanted = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE * (request.param == "out of order")
    return cl.CommandQueue(context, properties=wanted & context.devices[0].queue_properties)


@contextlib.contextmanager
def closed_gate(context):
    """An event that ends with the block. If the block waits for it, it ends after a while and the test fails."""
    gate = cl.UserEvent(context)
    rescue = threading.Timer(60, gate.set_status, [cl.command_execution_status.COMPLETE])
    rescue.start()
    try:
        yield gate
        assert gate.command_execution_status != cl.command_execution_status.COMPLETE, "a call waited"
    finally:
        rescue.cancel()
        if gate.command_execution_status != cl.command_execution_status.COMPLETE:
            gate.set_status(cl.command_execution_status.COMPLETE)


def write_after(gate, array, host):
    array.add_event(cl.enqueue_copy(array.queue, array.base_data, host, wait_for=[gate], is_blocking=False))


@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize("prepared", [False, True])
def test_views_in_and_out(opencl, kind, prepared):
    (shape, view), (operator, tensors, params) = VIEWS[kind], sample("depthwise_conv2d")
    source, target = values(shape), opencl.to_device(np.zeros(shape, np.float32))
    kernel = kernwright.prepare(kernwright.describe(operator, *tensors, **params))
    given = [view(opencl.to_device(source)), *tensors[1:]]
    kernel(*given, out=view(target)) if prepared else operator(*given, **params, out=view(target))
    whole = target.get()
    assert_right(view(whole), operator, [view(source), *tensors[1:]], params)
    view(whole)[...] = 0
    assert not whole.any()


def test_slices_of_a_batch_share_their_kernel_and_record(opencl, home):
    batch = values((5, 3, 3, 3))
    on_device, out = opencl.to_device(batch), opencl.empty(batch.shape)
    for cut in (lambda i: i, lambda i: slice(i, i + 1), lambda i: slice(i, i + 2)):
        slices = [whole[cut(i)] for i in range(4) for whole in (batch, on_device)]
        assert len({kernwright.describe(ops.lrn, x, out=out[cut(1)]).config_id for x in slices}) == 1
    for i in range(5):
        ops.lrn(on_device[i], out=out[i])
    assert len(list((home / "cache").glob("*.bin"))) == 1
    assert_right(out.get(), ops.lrn, [batch], {})


def test_in_place_and_overlap(opencl):
    operator, tensors, params = sample("batch_norm")
    x, *others = map(opencl.to_device, tensors)
    assert_right(operator(x, *others, out=x).get(), operator, tensors, params)
    batch = opencl.to_device(values((4, *IMAGE[1:])))
    operator(batch[:2], *others, out=batch[2:])
    alias = cl_array.Array(opencl.queue, IMAGE, np.float32, data=batch.base_data.get_sub_region(0, x.nbytes))
    for attempt in (
        lambda: operator(batch[:2], *others, out=batch[1:3]),
        lambda: operator(batch[1:3], *others, out=alias),
        lambda: operator(x, *others, out=x.transpose((0, 1, 3, 2))),
        lambda: ops.lrn(x, size=3, alpha=1.0, out=x),
        lambda: ops.lrn(kernwright.constant(x), size=3, alpha=1.0, out=x),
    ):
        with pytest.raises(InvalidArgumentError, match="out overlaps x"):
            attempt()


def test_a_view_that_leaves_its_buffer_is_refused(opencl):
    operator, (x,), params = sample("lrn")
    whole, small = opencl.to_device(x), opencl.to_device(x[:1])
    operator(whole, **params, out=operator(whole, **params))
    beyond = cl_array.Array(opencl.queue, IMAGE, np.float32, data=small.base_data)
    for name, tensors in (("x", {"x": beyond}), ("out", {"x": whole, "out": beyond})):
        with pytest.raises(InvalidArgumentError, match=f"{name} reaches beyond its buffer"):
            operator(**tensors, **params)


def test_small_device_arrays_serve_as_parameters(opencl):
    operator, tensors, _ = sample("space_to_batch")
    block = opencl.to_device(np.array([2, 9, 2], np.int32))[::2]
    padding = opencl.to_device(np.zeros((2, 2), np.int64))
    for margins in ([[0, 0], [0, 0]], [[0, 2], [1, 1]]):
        padding.set(np.array(margins))
        assert_right(
            operator(*tensors, block=block, padding=padding), operator, tensors, {"block": 2, "padding": margins}
        )


def test_calls_run_on_the_user_s_queue_and_do_not_wait(queue):
    operator, tensors, params = sample("batch_norm")
    x, *others = (cl_array.to_device(queue, np.ones_like(tensor)) for tensor in tensors)
    out = cl_array.empty_like(x)
    with closed_gate(queue.context) as gate:
        for array, tensor in zip((x, *others, out), (*tensors, np.zeros(IMAGE, np.float32)), strict=True):
            write_after(gate, array, tensor)
        for _ in range(40):
            operator(x, *others, out=out)
        result = ops.reorg(out, stride=2)
        assert len(out.events) <= 3
    assert isinstance(result, cl_array.Array)
    assert result.queue == queue
    assert_right(out.get(), operator, tensors, params)
    assert_right(result.get(), ops.reorg, [out.get()], {"stride": 2})


def test_an_input_is_not_overwritten_before_it_is_read(queue):
    _, (a, b, c), _ = sample("gemm")
    late, shared, other = (cl_array.to_device(queue, tensor) for tensor in (0 * a, b, c))
    with closed_gate(queue.context) as gate:
        write_after(gate, late, a)
        product = ops.gemm(late, shared)
        ops.gemm(other, other, other, out=shared)
        queue.flush()
        threading.Event().wait(0.2)
    assert_right(product.get(), ops.gemm, [a, b], {})


def test_work_on_another_queue_comes_first(context):
    _, (a, b, _), _ = sample("gemm")
    first, second = (cl_array.to_device(cl.CommandQueue(context), tensor) for tensor in (a, 0 * b))
    with closed_gate(context) as gate:
        write_after(gate, second, b)
        result = ops.gemm(first, second)
    second.queue.flush()
    assert result.queue == first.queue
    assert_right(result.get(), ops.gemm, [a, b], {})


def test_a_prepared_kernel_follows_its_arrays_to_their_context(queue):
    _, (a, b, _), _ = sample("gemm")
    constant = kernwright.constant(b)
    kernel = kernwright.prepare(kernwright.describe(ops.gemm, a, constant), config={"algorithm": "packed"})
    results = [kernel(cl_array.to_device(queue, scale * a), constant) for scale in range(1, 9)]
    for scale, result in enumerate(results, 1):
        assert result.queue == queue
        assert_right(result.get(), ops.gemm, [scale * a, b], {})


def test_threads_with_a_queue_each_fill_one_batch(context, switch_often):
    batch, queues = values((4, *IMAGE)), [cl.CommandQueue(context) for _ in range(4)]
    x, out = cl_array.to_device(queues[0], batch), cl_array.to_device(queues[0], 0 * batch)

    def work(i):
        for _ in range(50):
            ops.lrn(x[i].with_queue(queues[i]), size=3, alpha=1.0, out=out[i].with_queue(queues[i]))
        queues[i].flush()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    for got, image in zip(out.get(), batch, strict=True):
        assert_right(got, ops.lrn, [image], {"size": 3, "alpha": 1.0})


def test_arrays_that_cannot_be_used_together_are_refused(opencl, context):
    _, (a, b, _), _ = sample("gemm")
    ours, theirs = opencl.to_device(a), cl_array.to_device(cl.CommandQueue(context), b)
    assert_right(ops.gemm(ours, ours.with_queue(None)).get(), ops.gemm, [a, a], {})
    for other in (theirs, theirs.with_queue(None)):
        with pytest.raises(InvalidArgumentError, match="b is on another device or context"):
            ops.gemm(ours, other)
    with pytest.raises(InvalidArgumentError, match="the queue of a is None"):
        ops.gemm(ours.with_queue(None), ours)
    with pytest.raises(InvalidArgumentError, match="a device array"):
        opencl.to_device(ours)


def test_the_widest_vectors_can_call_the_driver_s_library(opencl):
    x, params = values((1, 2, 2, 32)), {"beta": 0.5, "layout": "NHWC", "kind": "in_map_2d"}
    config = {"vector_width": opencl.info.max_vector_width}
    assert_right(kernwright.prepare(kernwright.describe(ops.lrn, x, **params), config=config)(x), ops.lrn, [x], params)
