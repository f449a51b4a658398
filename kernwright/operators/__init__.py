"""The registry. The command line, tuning, export and the conformance tests all work from it."""

from kernwright.algorithms import buffers, knobs
from kernwright.core.errors import invalid
from kernwright.core.problem import Op
from kernwright.operators.attention import Attention
from kernwright.operators.batch_norm import BatchNorm
from kernwright.operators.common import arguments, images
from kernwright.operators.conv2d import Conv2d, IntegerConv2d
from kernwright.operators.conv_block import ConvBlock
from kernwright.operators.conv_transpose2d import ConvTranspose2d
from kernwright.operators.cumsum import CumSum
from kernwright.operators.depth_to_space import DepthToSpace
from kernwright.operators.depthwise_conv2d import DepthwiseConv2d
from kernwright.operators.elementwise import Cast, Elementwise
from kernwright.operators.excitation import Excitation
from kernwright.operators.fused import Fused
from kernwright.operators.gather import Gather
from kernwright.operators.gemm import Gemm, IntegerGemm
from kernwright.operators.gemm_nbits import GemmNbits
from kernwright.operators.grid_sample import GridSample
from kernwright.operators.integer_sampling import IntegerSampling
from kernwright.operators.lrn import Lrn
from kernwright.operators.non_max_suppression import NonMaxSuppression
from kernwright.operators.norms import GroupNorm, LayerNorm, RmsNorm
from kernwright.operators.pad import Pad
from kernwright.operators.panels import Interleave4x4, Transpose1xW
from kernwright.operators.pool2d import Pool2d
from kernwright.operators.recurrent import Gru, Lstm
from kernwright.operators.reduce_mean import ReduceMean
from kernwright.operators.reindexing import Concat, Slice, Transpose
from kernwright.operators.reorg import Reorg
from kernwright.operators.resize import Resize
from kernwright.operators.scatter import Scatter
from kernwright.operators.softmax import Softmax
from kernwright.operators.space_batch import BatchToSpace, SpaceToBatch
from kernwright.operators.top_k import TopK

# Operators written against version 0.1 import these four modules from here.
__all__ = ["ALL_OPERATORS", "REGISTRY", "arguments", "buffers", "find_op", "images", "knobs"]

REGISTRY: dict[str, Op] = {
    op.name: op
    for op in (
        DepthwiseConv2d(),
        SpaceToBatch(),
        BatchToSpace(),
        Reorg(),
        Lrn(),
        BatchNorm(),
        Interleave4x4(),
        Transpose1xW(),
        Gemm(),
        Conv2d(),
        Pool2d(),
        Elementwise(),
        ReduceMean(),
        Softmax(),
        Resize(),
        DepthToSpace(),
        Transpose(),
        Slice(),
        Pad(),
        Concat(),
        Cast(),
        LayerNorm(),
        RmsNorm(),
        GroupNorm(),
        Attention(),
        ConvTranspose2d(),
        GemmNbits(),
    )
}
#: With those that only networks use. They are tuned, recorded and tested like the others, but are not public.
ALL_OPERATORS: dict[str, Op] = REGISTRY | {
    op.name: op
    for op in (
        Fused(),
        ConvBlock(),
        Excitation(),
        Gather(),
        Scatter(),
        TopK(),
        CumSum(),
        NonMaxSuppression(),
        GridSample(),
        Lstm(),
        Gru(),
        IntegerGemm(),
        IntegerConv2d(),
        IntegerSampling(Pool2d(), kind="average"),
        IntegerSampling(Resize(), mode="linear", antialias=False),
    )
}


def find_op(name: str) -> Op:
    if name.lower() not in REGISTRY:
        raise invalid("the operator", name, f"one of {', '.join(REGISTRY)}")
    return REGISTRY[name.lower()]
