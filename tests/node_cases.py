"""ONNX's own node tests for the supported operators.

Recent onnx wheels hold no files for them. onnx.backend.test.case.node generates the cases.
"""

import re
import warnings
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node as generators

from kernwright.graph.onnx_import.conversion import CONVERTERS

#: Those that the installed onnx knows.
OPERATORS = sorted(filter(onnx.defs.has, CONVERTERS))
#: Patterns for the names of cases that must be refused, by the reason.
REFUSED = {
    "training": r"training_dropout|training_mode",
    "the indices of a maximum": r"with_argmax",
    "three axes of space": r"convtranspose_3d|gridsample_volumetric",
    "a region of interest": r"resize_tf_crop",
    "a scatter that averages": r"scatter.*_mean",
    "float64": r"to_DOUBLE",
}
#: Cases that are not run, by the reason.
LEFT_OUT = {"onnxruntime gives our answer, not the test's": r"averagepool_3d.*include_pad_is_1_ceil_mode_is_True"}
if np.lib.NumpyVersion(onnx.__version__) < "1.24.0":
    LEFT_OUT["older releases expect corners aligned to a fractional size"] = r"downsample_scales_(linear|cubic)_align"


@cache
def _cases():
    """Of float64, only Einsum's, which has no others. `prepared` makes those float32."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        plain = [case for case in generators.collect_testcases(None) if all(map(_is_plain, _arrays(case)))]
    return [case for case in plain if "einsum" in case.name or all(own.dtype != np.float64 for own in _arrays(case))]


def cases_of(op):
    """Leaves out those with an input or output that is not a tensor of one of NumPy's own types of number."""
    return [case for case in _cases() if [node.op_type for node in case.model.graph.node] == [op]]


def expanded_cases():
    """Operators that ONNX spells out in simpler ones, all of them supported, and without float64."""
    graphs = ((case, {node.op_type for node in case.model.graph.node}) for case in _cases())
    return [
        case
        for case, ops in graphs
        if len(case.model.graph.node) > 1 and ops <= set(CONVERTERS) and not _has_doubles(case)
    ]


def _has_doubles(case):
    attributes = (attribute for node in case.model.graph.node for attribute in node.attribute)
    return any((attribute.name, attribute.i) == ("to", onnx.TensorProto.DOUBLE) for attribute in attributes)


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
    """The model, its inputs and its right outputs. Every input is given at run time: indices, shapes and axes too."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for entry in (*model.graph.input, *model.graph.output):
        if entry.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
            entry.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    arrays = [np.asarray(array, np.float32 if array.dtype == np.float64 else None) for array in _arrays(case)]
    names = [entry.name for entry in model.graph.input]
    return model, dict(zip(names, arrays, strict=False)), arrays[len(names) :]


def assert_passes(case, outputs, expected):
    """By the case's own tolerance. Its absolute part is raised to one rounding of the largest value."""
    for got, right in zip(outputs, expected, strict=True):
        if right.dtype.kind != "f":
            np.testing.assert_array_equal(got, right, err_msg=case.name, strict=True)
            continue
        rounding = np.finfo(right.dtype).eps * np.abs(right[np.isfinite(right)]).max(initial=0)
        np.testing.assert_allclose(got, right, case.rtol, max(case.atol, rounding), err_msg=case.name, strict=True)
