"""ONNX's node tests and whole architectures, on the device."""

import pytest

import kernwright
from kernwright.graph.onnx_import import read_onnx
from tests import node_cases
from tests.graphs import assert_like_onnxruntime, random_graph
from tests.networks import FULL, TINY, assert_agree, network, random_inputs, run_onnxruntime, saved
from tests.onnx_forms import FORMS, form_model

_SAMPLE = {
    "ArgMax": "test_argmax_keepdims_random_select_last_index",
    "Attention": "test_attention_3d_gqa_with_past_and_present",
    "AveragePool": "test_averagepool_2d_pads_count_include_pad",
    "Conv": "test_conv_with_autopad_same",
    "DepthToSpace": "test_depthtospace_crd_mode_example",
    "Gather": "test_gather_negative_indices",
    "Gemm": "test_gemm_all_attributes",
    "NonMaxSuppression": "test_nonmaxsuppression_two_classes",
    "Pad": "test_constant_pad",
    "PRelu": "test_prelu_broadcast",
    "Shape": "test_shape",
    "Slice": "test_slice_neg_steps",
    "Softmax": "test_softmax_large_number",
    "Split": "test_split_variable_parts_2d_opset18",
}


def check(case, device):
    model, inputs, expected = node_cases.prepared(case)
    node_cases.assert_passes(case, kernwright.load_onnx(model, device=device).run(inputs), expected)


@pytest.mark.parametrize("op", _SAMPLE)
def test_a_sample_of_the_node_tests(op, device):
    check({case.name: case for case in node_cases.runnable(op)}[_SAMPLE[op]], device)


@pytest.mark.slow
@pytest.mark.parametrize("op", node_cases.OPERATORS)
def test_node_tests(op, device):
    failures = {}
    for case in node_cases.runnable(op):
        try:
            check(case, device)
        except Exception as error:  # One failure must not hide the cases after it.
            failures[case.name] = error
    assert not failures, "\n".join(f"{name}: {error!r:.300}" for name, error in failures.items())


def compare(model, tolerance, folder, device):
    path = saved(model, folder)
    inputs = random_inputs(read_onnx(path))
    assert_agree(kernwright.load_onnx(path, device=device).run(inputs), run_onnxruntime(path, inputs), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_forms_that_the_node_tests_lack(form, device, tmp_path):
    compare(*form_model(form), tmp_path, device)


@pytest.mark.parametrize("name", [*TINY, *(pytest.param(name, marks=pytest.mark.slow) for name in FULL)])
def test_architectures(name, device, tmp_path):
    compare(network(name), 1e-4, tmp_path, device)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 30))])
def test_random_graphs(seed, device):
    model, inputs = random_graph(seed)
    outputs = kernwright.load_onnx(model, device=device, layout=("nchw", "nhwc")[seed % 2]).run(inputs)
    assert_like_onnxruntime(outputs, model, inputs)
