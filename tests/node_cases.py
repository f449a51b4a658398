"""ONNX's own node tests for the supported operators.

Recent onnx wheels hold no files for them. Importing a module of onnx.backend.test.case.node generates its cases.
"""

import importlib
import inspect
import re
from functools import cache
from importlib.util import find_spec

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node as generators

from kernwright.graph.onnx_import.conversion import CONVERTERS
from kernwright.graph.onnx_import.converters import Fixed

OPERATORS = sorted(CONVERTERS)
_MODULES = {
    "And": "and_",
    "BatchNormalization": "batch_normalization",
    "GreaterOrEqual": "greater_or_equal",
    "LessOrEqual": "less_or_equal",
    "Not": "not_",
    "Or": "or_",
    "Range": "rangeop",
}
#: Patterns for the names of cases that must be refused at load, by the reason.
REFUSED = {
    "training": r"training",
    "a second output": r"with_argmax|dropout.*mask",
    "other kinds of Resize": r"resize.*(cubic|antialias|tf_crop|_symmetric)",
    "Pad that wraps": r"wrap_pad|pad_wrap",
    "other types": r"FLOAT(16)?_to_DOUBLE|softmax.*(float64|tied)|pool.*uint8|types_int\d+_float|max_bool",
    "a reduction over nothing": r"reduce_(max|sum)_empty_set(_bool)?$",
}
#: Cases that are not run, by the reason.
LEFT_OUT = {"onnxruntime gives our answer, not the test's": r"averagepool_3d.*include_pad_is_1_ceil_mode_is_True"}
if np.lib.NumpyVersion(onnx.__version__) < "1.24.0":
    LEFT_OUT["older releases expect corners aligned to a fractional size"] = r"downsample_scales_linear_align"


@cache
def cases_of(op):
    """Leaves out those with an input or output that is not a tensor of one of NumPy's own types of number."""
    module = f"{generators.__name__}.{_MODULES.get(op, op.lower())}"
    if find_spec(module):
        with np.errstate(all="ignore"):
            importlib.import_module(module)
    found = [case for case in generators._NodeTestCases if [node.op_type for node in case.model.graph.node] == [op]]
    return [case for case in found if "_expanded" not in case.name and all(map(_is_plain, _arrays(case)))]


def _arrays(case):
    values = [value for part in case.data_sets[0] for value in part]
    return [numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in values]


def _is_plain(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype.isbuiltin == 1 and value.dtype.kind in "biuf"


def reason(case, table):
    return next((why for why, pattern in table.items() if re.search(pattern, case.name)), None)


def runnable(op):
    return [case for case in cases_of(op) if not reason(case, REFUSED | LEFT_OUT)]


def prepared(case):
    """The model, its inputs and its right outputs. Shapes, axes and the like become constants, as in real models."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    node, names, arrays = model.graph.node[0], [entry.name for entry in model.graph.input], _arrays(case)
    parameters = list(inspect.signature(CONVERTERS[node.op_type]).parameters.values())[1:]
    fixed = {name for name, parameter in zip(node.input, parameters, strict=False) if parameter.annotation is Fixed}
    inputs = {}
    for name, array in zip(names, map(np.asarray, arrays), strict=False):
        if name in fixed or array.dtype not in (np.float32, np.float16):
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            inputs[name] = array
    return model, inputs, [np.asarray(array) for array in arrays[len(names) :]]


def assert_passes(case, outputs, expected):
    """By the case's own tolerance. Its absolute part is raised to one rounding of the largest value."""
    for got, right in zip(outputs, expected, strict=True):
        if right.dtype.kind != "f":
            np.testing.assert_array_equal(got, right, err_msg=case.name, strict=True)
            continue
        rounding = np.finfo(right.dtype).eps * np.abs(right[np.isfinite(right)]).max(initial=0)
        np.testing.assert_allclose(got, right, case.rtol, max(case.atol, rounding), err_msg=case.name, strict=True)
