"""Coordinates that come from a tensor's data."""

from kernwright.codegen.index import Index
from kernwright.codegen.kernel import KernelWriter


def looked_up(kernel: KernelWriter, text: str, extent: int) -> Index:
    """An int expression as a coordinate. The template has made sure that it lies in `range(extent)`."""
    if kernel.index_type != "int":
        text = kernel.dialect.convert(text, kernel.index_type)
    elif not text.replace(".", "").isidentifier():
        text = f"({text})"
    return Index.variable(text, 0, extent - 1)
