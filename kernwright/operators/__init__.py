"""The registry. The command line, tuning, export and the conformance tests all work from it."""

from kernwright.core.errors import invalid
from kernwright.core.problem import Op
from kernwright.operators.batch_norm import BatchNorm
from kernwright.operators.conv import Conv2d
from kernwright.operators.depthwise import DepthwiseConv2d
from kernwright.operators.gemm import Gemm
from kernwright.operators.lrn import Lrn
from kernwright.operators.panels import Interleave4x4, Transpose1xW
from kernwright.operators.reorg import Reorg
from kernwright.operators.space_batch import BatchToSpace, SpaceToBatch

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
    )
}


def find_op(name: str) -> Op:
    if name.lower() not in REGISTRY:
        raise invalid("the operator", name, f"one of {', '.join(REGISTRY)}")
    return REGISTRY[name.lower()]
