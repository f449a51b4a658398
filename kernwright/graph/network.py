"""A model that has been read and fused, for one set of shapes. It needs no device yet."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import FLOATS, DType, parse_dtype
from kernwright.core.errors import invalid
from kernwright.graph.ir import Graph
from kernwright.graph.linking import Program, link
from kernwright.graph.onnx_import import OnnxSource, Shapes, read_onnx
from kernwright.graph.passes.attention import find_attention
from kernwright.graph.passes.folding import fold
from kernwright.graph.passes.fusion import fuse
from kernwright.graph.passes.layouts import remembered
from kernwright.graph.passes.lowering import lower
from kernwright.graph.passes.merging import merge_products
from kernwright.graph.passes.precision import with_precision
from kernwright.graph.passes.quantization import with_own_dequantizations, with_parameters
from kernwright.graph.passes.tables import with_tables
from kernwright.graph.passes.wishes import takes_layout
from kernwright.operators.common.arguments import choice
from kernwright.operators.common.images import LAYOUTS


@dataclass(frozen=True)
class Options:
    """How a model is to be compiled, as `load_onnx` describes it."""

    dtype: DType | None = None
    layout: str | None = None
    arithmetic: str = "f32"
    keep_f32: tuple[str, ...] = ()

    @staticmethod
    def checked(dtype: Any = None, layout: Any = None, arithmetic: Any = "f32", keep_f32: Any = ()) -> "Options":
        wanted = None if dtype is None else parse_dtype(dtype)
        if wanted is not None and wanted not in FLOATS:
            raise invalid("dtype", dtype, "f32, f16, or None for the model's own")
        names = (keep_f32,) if isinstance(keep_f32, str) else keep_f32
        if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
            raise invalid("keep_f32", keep_f32, "names of layers")
        layout = None if layout is None else choice("layout", layout, LAYOUTS)
        return Options(wanted, layout, choice("arithmetic", arithmetic, ("f32", "f16")), tuple(names))


class Network:
    def __init__(self, graph: Graph, options: Options | None = None) -> None:
        options = options or Options()
        folded = fold(find_attention(with_tables(graph)), options.dtype)
        fused = with_parameters(merge_products(fuse(with_own_dequantizations(folded))))
        self.graph = with_precision(fused, options.dtype, options.keep_f32, options.arithmetic)
        layouts: Sequence[str] = LAYOUTS if any(map(takes_layout, self.graph.nodes)) else LAYOUTS[:1]
        #: By layout: all that the network may run in.
        self.schedules = {name: lower(self.graph, name) for name in ((options.layout,) if options.layout else layouts)}

    @staticmethod
    def read(source: Any, shapes: Shapes | None = None, dtype: Any = None, layout: str | None = None) -> "Network":
        return Network(read_onnx(source, shapes), Options.checked(dtype, layout))

    def program(self, device: DeviceInfo) -> Program:
        """With the layout and the variants that the tuning database now favours."""
        return link(remembered(self.schedules, device), device)


def with_batch(source: OnnxSource, shapes: Shapes, batch: int) -> dict[str, tuple[int, ...]]:
    """Every input's shape, with this batch in those whose first dimension is dynamic."""
    declared = {name: entry.dimensions for name, entry in source.inputs.items()}
    dynamic = [name for name, own in declared.items() if own is None or (own and isinstance(own[0], str))]
    known = source.shapes(shapes)
    if not dynamic and all(shape[:1] != (batch,) for shape in known.values()):
        raise invalid("the batch", batch, "the model's own, which is fixed; export it with a dynamic batch")
    return {name: (batch, *shape[1:]) if name in dynamic else shape for name, shape in known.items()}
