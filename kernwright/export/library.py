"""The C99 library of an export, with its header, its demo and its build files."""

import math
from functools import cache
from typing import NamedTuple

import jinja2

from kernwright.core.plan import Buffer
from kernwright.core.tensor import shape_text
from kernwright.export import c_text
from kernwright.export.package import Package, first_element, identifiers, is_constant, memory_bytes
from kernwright.export.tables import Tables
from kernwright.native import amalgamation

_API_TITLES = {"opencl": "OpenCL", "vulkan": "Vulkan", "gles": "OpenGL ES"}
_C_TYPES = {"float16": "uint16_t", "float32": "float", "float64": "double", "bool": "uint8_t"}


class _Length(NamedTuple):
    """An output is `rows` rows of `entries` entries, of which only as many count as the tensor `source` says."""

    source: int
    axis: int
    rows: int
    entries: int


class _Tensor(NamedTuple):
    """One of the caller's tensors, as the templates see it."""

    buffer: Buffer
    #: Starts with the role, so that no tensor's name can be a keyword.
    symbol: str
    bytes: int
    constant: bool
    in_place: bool
    length: _Length | None

    @property
    def is_input(self) -> bool:
        return self.buffer.role == "input"

    @property
    def c_type(self) -> str:
        name = self.buffer.spec.dtype.name
        return "const " * self.is_input + _C_TYPES.get(name, f"{name}_t")

    @property
    def summary(self) -> str:
        spec, first = self.buffer.spec, first_element(self.buffer)
        strides = "" if spec.is_dense else f", strides {list(spec.strides)}, starting at element {first}"
        return f"{spec.dtype.name} {shape_text(spec.shape)}{strides}"


def library_files(package: Package) -> dict[str, str]:
    """The text of each file, by name."""
    name, api = package.name, package.api
    context = {
        "package": package,
        "name": name,
        "NAME": name.upper(),
        "api": api,
        "api_title": _API_TITLES[api],
        "given": _tensors(package),
        "variants": [Tables(package, variant) for variant in package.variants],
        "has_weights": bool(package.weights.content),
        "runs_on_zeros": all(own.kind != "pointer" for launch in package.launches for own in launch.arguments),
        "runtime": amalgamation("runtime.c", f"{api}.c", "library/instance.c"),
    }
    templates = {f"{name}.h": "header", f"{name}.c": "library", "demo.c": "demo"}
    templates |= {"Makefile": "make", "CMakeLists.txt": "cmake"}
    return {file: _environment().get_template(f"{stem}.jinja").render(context) for file, stem in templates.items()}


def build_products(package: Package) -> tuple[str, ...]:
    """What `make` will write."""
    return f"{package.name}.o", f"lib{package.name}.a", "demo"


def _tensors(package: Package) -> list[_Tensor]:
    buffers = package.given
    symbols = identifiers(f"{buffer.role}_{buffer.name.removeprefix(buffer.role) or buffer.name}" for buffer in buffers)
    return [
        _Tensor(
            own,
            symbol,
            memory_bytes(own),
            is_constant(own, package.launches),
            own.name in package.in_place,
            _length(package, own),
        )
        for own, symbol in zip(buffers, symbols, strict=True)
    ]


def _length(package: Package, buffer: Buffer) -> _Length | None:
    if buffer.name not in package.lengths:
        return None
    (axis, source), shape = package.lengths[buffer.name], buffer.spec.shape
    return _Length([own.name for own in package.given].index(source), axis, math.prod(shape[:axis]), shape[axis])


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kernwright.export"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        c_string=c_text.string, c_pieces=c_text.pieces, c_comment=c_text.comment, c_words=c_text.words
    )
    return environment
