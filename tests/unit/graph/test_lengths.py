"""What follows a tensor whose length depends on the data."""

import numpy as np
import pytest

from kernwright import UnsupportedError
from tests.graphs import assert_same
from tests.networks import interpret, run_onnxruntime, small_model
from tests.onnx_forms import noise

_WEIGHTS = {"zero": np.float32(0), "half": np.float32([0.5]), "first": 0, "third": 2, "w": noise(2, 4)}
_WEIGHTS |= {"zeros": [0], "ones": [1], "twos": [2], "back": [-1], "far": [-99], "many": [99], "pair": [0, 1]}
FOLLOWED = {
    "arithmetic": "a = Exp(kept) y = Mul(a, kept)",
    "a column": "y = Gather<axis=1>(kept, third)",
    "joined across": "a = Slice(kept, zeros, twos, ones) y = Concat<axis=1>(a, kept)",
    "reduced across": "y = ReduceSum(kept, ones)",
    "transposed": "y = Transpose(kept)",
    "at most two": "y = Slice(kept, zeros, twos)",
    "at most many": "y = Slice(kept, zeros, many, zeros)",
    "its shape": "y = Shape(kept)",
    "expanded to its shape": "s = Shape(kept) y = Expand(half, s)",
    "reshaped by its shape": "n = Shape<end=1>(kept) s = Concat<axis=0>(n, twos, twos) y = Reshape(kept, s)",
    "suppressed": """b = Unsqueeze(kept, zeros) c = ReduceMin<axes=[1], keepdims=0>(kept) s = Unsqueeze(c, pair)
        found = NonMaxSuppression(b, s, many, half) i = Gather<axis=1>(found, third) y = Gather(kept, i)""",
}
REFUSED = {
    "reduced along": "y = ReduceSum(kept, zeros)",
    "reversed": "y = Slice(kept, back, far, zeros, back)",
    "without the first": "y = Slice(kept, ones, many)",
    "joined along": "y = Concat<axis=0>(kept, w)",
    "folded": "s = Concat<axis=0>(twos, back, twos) y = Reshape(kept, s)",
    "a softmax": "y = Softmax<axis=0>(kept)",
    "one more": "n = Shape<end=1>(kept) s = Add(n, ones) y = Expand(half, s)",
}


def model_with(body):
    rows = "top = Gather<axis=1>(x, first) keep = Greater(top, zero) kept = Compress<axis=0>(x, keep)"
    return small_model(f"(float[9,4] x) => (y) {{ {rows} {body} }}", **_WEIGHTS)


@pytest.mark.parametrize("case", FOLLOWED)
def test_the_length_is_followed(case):
    model = model_with(FOLLOWED[case])
    for x in (noise(9, 4), np.abs(noise(9, 4)), noise(9, 4) - np.float32([[0]] + [[9]] * 8), -np.abs(noise(9, 4))):
        assert_same(interpret(model, {"x": x}), run_onnxruntime(model, {"x": x}))


def test_a_negative_index_counts_from_the_true_end():
    model, x = model_with("y = Gather(kept, back)"), noise(9, 4)
    x[-1, 0] = -1
    assert_same(interpret(model, {"x": x}), [x[x[:, 0] > 0][-1:]])


@pytest.mark.parametrize("case", REFUSED)
def test_what_mixes_entries_with_padding_is_refused(case):
    with pytest.raises(UnsupportedError, match=r"depends on the data|must be a constant"):
        interpret(model_with(REFUSED[case]), {"x": noise(9, 4)})
