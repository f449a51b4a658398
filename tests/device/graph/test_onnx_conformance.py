"""ONNX's node tests and whole architectures, on the device."""

import math
import random

import pytest

import kernwright
from kernwright.graph.onnx_import import read_onnx
from tests import node_cases
from tests.examples import DEPTH, SEED
from tests.graphs import assert_like_onnxruntime, random_graph
from tests.networks import FULL, TINY, assert_agree, network, random_inputs, run_onnxruntime, saved
from tests.onnx_forms import FORMS, form_model


def check(case, device):
    model, inputs, expected = node_cases.prepared(case)
    node_cases.assert_passes(case, kernwright.load_onnx(model, device=device).run(inputs), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("op", node_cases.OPERATORS)
def test_node_tests(op, device):
    """Below a depth of 1 it takes that share of the operator's cases, and at least one."""
    failures, cases = {}, node_cases.runnable(op)
    for case in random.Random(SEED).sample(cases, math.ceil(min(DEPTH, 1) * len(cases))):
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
@pytest.mark.thorough
def test_architectures(name, device, tmp_path):
    compare(network(name), 1e-4, tmp_path, device)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(1, int(30 * DEPTH)))]
)
def test_random_graphs(seed, device):
    model, inputs = random_graph(seed)
    outputs = kernwright.load_onnx(model, device=device, layout=("nchw", "nhwc")[seed % 2]).run(inputs)
    assert_like_onnxruntime(outputs, model, inputs)
