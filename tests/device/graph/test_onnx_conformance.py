"""ONNX's node tests and whole architectures, on the device."""

import pytest

import kernwright
from kernwright.graph.onnx_import import read_onnx
from tests import node_cases
from tests.networks import FULL, TINY, assert_agree, network, random_inputs, run_onnxruntime, saved
from tests.onnx_forms import FORMS, form_model

_SAMPLE = {
    "AveragePool": "test_averagepool_2d_pads_count_include_pad",
    "Conv": "test_conv_with_autopad_same",
    "DepthToSpace": "test_depthtospace_crd_mode_example",
    "Gemm": "test_gemm_all_attributes",
    "Pad": "test_constant_pad",
    "PRelu": "test_prelu_broadcast",
    "Shape": "test_shape",
    "Slice": "test_slice_neg_steps",
    "Softmax": "test_softmax_large_number",
    "Split": "test_split_variable_parts_2d_opset18",
}


def check(case, folder, device):
    model, inputs, expected = node_cases.prepared(case)
    node_cases.assert_passes(case, kernwright.load_onnx(saved(model, folder), device=device).run(inputs), expected)


@pytest.mark.parametrize("op", _SAMPLE)
def test_a_sample_of_the_node_tests(op, device, tmp_path):
    check({case.name: case for case in node_cases.runnable(op)}[_SAMPLE[op]], tmp_path, device)


@pytest.mark.slow
@pytest.mark.parametrize("op", node_cases.OPERATORS)
def test_node_tests(op, device, tmp_path):
    failures = {}
    for case in node_cases.runnable(op):
        try:
            check(case, tmp_path, device)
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
