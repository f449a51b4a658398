"""The C99 library of an OpenCL export, with its header, demo and Makefile."""

from functools import cache
from typing import NamedTuple

import jinja2

from kernwright.codegen.dialect import TEXEL
from kernwright.core.dtypes import DType
from kernwright.core.errors import UnsupportedError
from kernwright.core.plan import SM_90A, Buffer
from kernwright.core.tensor import shape_text
from kernwright.export import c_text
from kernwright.export.package import Package, first_element, identifiers, memory_bytes

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}


class _Tensor(NamedTuple):
    """A buffer as the templates see it."""

    buffer: Buffer
    #: Starts with the role, so that no tensor's name can be a keyword.
    symbol: str
    bytes: int
    offset: int
    constant: bool
    in_place: bool

    @property
    def summary(self) -> str:
        spec = self.buffer.spec
        strides = "" if spec.is_dense else f", strides {list(spec.strides)}, starting at element {self.offset}"
        return f"{spec.dtype.name} {shape_text(spec.shape)}{strides}"


def library_files(package: Package) -> dict[str, str]:
    """The text of each file, by name."""
    tensors = _tensors(package)
    context = {
        "package": package,
        "name": package.name,
        "NAME": package.name.upper(),
        "tensors": tensors,
        "given": [tensor for tensor in tensors if tensor.buffer.role in ("input", "output")],
        "symbols": {tensor.buffer.name: tensor.symbol.upper() for tensor in tensors},
        "bases": {buffer.name: buffer.base or buffer.name for buffer in package.plan.buffers},
        "textures": _textures(package, tensors),
        "sm_90a": SM_90A if any(SM_90A in launch.source for launch in package.plan.launches) else None,
        "programs": {source: position for position, source in enumerate(package.kernel_files)},
    }
    templates = {f"{package.name}.h": "header", f"{package.name}.c": "library", "demo.c": "demo", "Makefile": "make"}
    return {file: _environment().get_template(f"{stem}.jinja").render(context) for file, stem in templates.items()}


def build_products(package: Package) -> tuple[str, ...]:
    """What `make` will write."""
    return f"{package.name}.o", f"lib{package.name}.a", "demo"


def _tensors(package: Package) -> list[_Tensor]:
    """The caller's come first, the inputs before the outputs."""
    plan = package.plan
    buffers = [*plan.with_role("input"), *plan.with_role("output"), *plan.with_role("scratch", "prepared", "table")]
    buffers += plan.with_role("weights", "view")
    symbols = identifiers(f"{buffer.role}_{buffer.name.removeprefix(buffer.role) or buffer.name}" for buffer in buffers)
    return [
        _Tensor(
            own, symbol, memory_bytes(own), first_element(own), package.is_constant(own), own.name in package.in_place
        )
        for own, symbol in zip(buffers, symbols, strict=True)
    ]


def _textures(package: Package, tensors: list[_Tensor]) -> dict[str, tuple[int, int]]:
    """For each tensor that is read as a texture, the size of an element and the texels from its buffer's start."""
    names = {own.buffer for launch in package.plan.launches for own in launch.arguments if own.kind == "texels"}
    found = {}
    for tensor in (tensor for tensor in tensors if tensor.buffer.name in names):
        spec = tensor.buffer.spec
        found[tensor.buffer.name] = spec.itemsize, (texels := (tensor.offset + spec.reach.stop) // TEXEL)
        if texels > package.device.max_texels:
            raise UnsupportedError(
                f"{tensor.buffer.name} lies too far into its buffer to be read as a texture on {package.device.key}; "
                "export with KERNWRIGHT_DISABLE_FEATURES=texel_buffers"
            )
    return found


def _c_type(dtype: DType) -> str:
    return "cl_float" if dtype.kind == "f" else f"cl_{'u' * (dtype.kind == 'u')}{_INTEGERS[dtype.itemsize]}"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kernwright.export"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(c_string=c_text.string, c_pieces=c_text.pieces, c_comment=c_text.comment, c_type=_c_type)
    return environment
