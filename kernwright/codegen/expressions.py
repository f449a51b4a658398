"""Renders expressions, for every dialect. Each becomes a small function ahead of the kernel.

Bools and integers of up to 32 bits are held in 32-bit lanes. A 64-bit integer is a pair of words and has no vector
form, so it needs no 64-bit type on the device.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from kernwright.codegen.definitions import OF_FLOATS, OF_FLOATS_BY_NATIVE_FUNCTIONS, OF_INTEGERS
from kernwright.codegen.dialect import PAIR, Dialect
from kernwright.codegen.rounding import with_short_roundings
from kernwright.codegen.view import View
from kernwright.core.device_info import Feature
from kernwright.core.dtypes import BOOL, F16, F32, S32, U32, DType, short_name
from kernwright.core.expression import CAST, CONSTANT, LOAD, SELECT, Expr, load, loads_of, nodes_of

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_RAW_OPERATORS = {"raw_div": "/", "raw_fmod": "%", "raw_shift_left": "<<", "raw_shift_right": ">>"}
#: On a type of under 32 bits, these can give a value outside its range.
_OVERFLOWING = ("add", "sub", "mul", "neg", "raw_shift_left", CAST)
#: Their constant parameters are written into the function, which then has less to do.
_SPECIALISED = ("clamp",)
#: A longer expression gets a variable of its own.
_LONGEST_TERM = 50
#: Reordering a sum with a number up to this size, as in a polynomial, costs a few roundings at most.
_HARMLESS_SHIFT = 4


def lane_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float"
    return PAIR if dtype.itemsize == 8 else "uint" if dtype == U32 else "int"


class Expressions:
    """The expressions of one kernel."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        # OpenCL leaves the accuracy of native functions open, but PTX defines that of the instructions behind them.
        self._of_floats = OF_FLOATS_BY_NATIVE_FUNCTIONS if dialect.device.has(Feature.PTX_MMA) else OF_FLOATS
        self._functions: dict[tuple[Expr, int], str] = {}

    def type(self, dtype: DType, width: int = 1) -> str:
        return self.dialect.type(lane_type(dtype), width)

    def spread(self, scalar: str, dtype: DType, width: int) -> str:
        """A vector with this value in every lane."""
        return self.dialect.construct(lane_type(dtype), width, [scalar])

    def value(self, root: Expr, name: str, width: int, loads: Mapping[str, str]) -> str:
        """An expression's value, given that of each load as a vector of this width. `name` is for its function."""
        if root.function == LOAD:
            return loads[root.value]
        if root.function == CONSTANT:
            return self._literal(root, width)
        parameters = loads_of([root])
        function = self._function(root, name, width, list(parameters.values()))
        arguments = [loads[name] for name in parameters]
        if sum(map(len, arguments)) > 2 * _LONGEST_TERM:
            return "".join([f"{function}(\n", ",\n".join(arguments), ")"])
        return f"{function}({', '.join(arguments)})"

    def total(self, function: str, dtype: DType, width: int, terms: Sequence[str]) -> str:
        """Combines terms in pairs, which rounds less than a chain does and leaves the device more to overlap."""
        return bare(self._paired(function, dtype, width, terms))

    def _paired(self, function: str, dtype: DType, width: int, terms: Sequence[str]) -> str:
        if len(terms) == 1:
            return terms[0]
        halves = [
            self._paired(function, dtype, width, half) for half in (terms[: len(terms) // 2], terms[len(terms) // 2 :])
        ]
        return self._applied(Expr(function, dtype, (load("a", dtype), load("b", dtype))), halves, width)

    def _function(self, root: Expr, name: str, width: int, parameters: Sequence[Expr]) -> str:
        if (root, width) not in self._functions:
            lines = self._body(with_short_roundings(root, self.dialect.device), width)
            name = self._free_name(f"{name}_{short_name(root.dtype)}{f'x{width}' * (width > 1)}")
            listed = ", ".join(f"{self.type(own.dtype, width)} {own.value}" for own in parameters)
            signature = f"{self.dialect.inline}{self.type(root.dtype, width)} {name}({listed or 'void'})"
            self.dialect.helpers[name] = "\n".join([signature, "{", *lines, "}", ""])
            self._functions[root, width] = name
        return self._functions[root, width]

    def _free_name(self, wanted: str) -> str:
        names = (wanted, *(f"{wanted}_{number}" for number in range(2, len(self.dialect.helpers) + 3)))
        return next(name for name in names if name not in self.dialect.helpers)

    def _body(self, root: Expr, width: int) -> list[str]:
        """Values that are used twice, or are long, become variables."""
        nodes = nodes_of([root])
        uses = Counter(operand for node in nodes for operand in self._reads(node))
        uses.update(operand for node in nodes if _is_float_choice(node) for operand in self._reads(node))
        texts: dict[Expr, str] = {}
        lines: list[str] = []
        for node in (node for node in nodes if uses[node] or node is root):
            text = texts[node] = self._text(node, texts, width)
            keeps_order = node.function in _OPERATORS and any(map(_may_cancel, node.operands))
            precise = self.dialect.precise() if keeps_order else ""
            if precise or (node.operands and node is not root and (uses[node] > 1 or len(text) > _LONGEST_TERM)):
                texts[node] = f"t{len(lines)}"
                declared = f"{precise}{self.dialect.const}{self.type(node.dtype, width)} {texts[node]}"
                lines.append(f"{declared} = {bare(text)};")
        return [*lines, f"return {bare(texts[root])};"]

    @staticmethod
    def _reads(node: Expr) -> tuple[Expr, ...]:
        return (*node.operands[0].operands, *node.operands[1:]) if _is_float_choice(node) else node.operands

    def _text(self, node: Expr, texts: Mapping[Expr, str], width: int) -> str:
        if node.function == LOAD:
            return str(node.value)
        if node.function == CONSTANT:
            return self._literal(node, width)
        operands = [texts[operand] for operand in self._reads(node)]
        if _is_float_choice(node):
            left, right, then, otherwise = operands
            return f"({self.dialect.if_less(left, right, then, otherwise, width)})"
        return self._applied(node, operands, width)

    def _literal(self, node: Expr, width: int) -> str:
        text = self.dialect.splat(node.value, lane_type(node.dtype), width)
        return f"({text})" if text.startswith("-") else text

    def _applied(self, node: Expr, operands: list[str], width: int) -> str:
        dialect, function, given = self.dialect, node.function, node.operands[-1].dtype
        definitions = self._of_floats if given == F32 else OF_INTEGERS
        if function in definitions and not (given == F32 and function in dialect.precise_functions):
            return self._defined(node, operands, width)
        if function in ("parameter", "raw_in_range"):
            return operands[0]
        if (instruction := function.removeprefix("ptx_")) != function:
            name = dialect.inline_ptx(instruction, width, lane_type(node.dtype), lane_type(given), len(operands))
            return f"{name}({', '.join(map(bare, operands))})"
        if function == SELECT:
            condition, then, otherwise = operands
            return dialect.choose(condition, then, otherwise, width)
        if function == CAST:
            return self._wrapped(self._converted(operands[0], given, node.dtype, width), node, width)
        if given.itemsize == 8:
            return self._on_pairs(function.removeprefix("raw_"), operands, given)
        return self._wrapped(self._primitive(function, operands, width), node, width)

    def _primitive(self, function: str, operands: list[str], width: int) -> str:
        dialect = self.dialect
        if symbol := _OPERATORS.get(function) or _RAW_OPERATORS.get(function):
            return f"({operands[0]} {symbol} {operands[1]})"
        if function == "neg":
            return f"(-{operands[0]})"
        if function in ("less", "equal", "isnan"):
            return dialect.test(function, operands, width)
        if function == "max":
            return dialect.larger(bare(operands[0]), bare(operands[1]), width)
        if function == "raw_nearest_int":
            return dialect.nearest_int(operands[0], width)
        if function == "raw_shortened":
            bits = dialect.reinterpret(bare(operands[0]), "uint", width)
            return dialect.reinterpret(f"({bits} + 0x800u) & 0xfffff000u", "float", width)
        if function == "rescale":
            return f"{dialect.rescale(width)}({', '.join(map(bare, operands))})"
        if function == "round_to_half":
            halves = View("", F16, {}, 16)
            return dialect.decode(halves, dialect.encode(halves, operands[0], width), width)
        name = {"abs": "fabs", "round": "rint"}.get(function, function.removeprefix("raw_"))
        return f"{dialect.function(name)}({', '.join(map(bare, operands))})"

    def _defined(self, node: Expr, operands: list[str], width: int) -> str:
        fixed = [node.function in _SPECIALISED and operand.function == CONSTANT for operand in node.operands]
        names = "x" if len(operands) == 1 else "abc"
        arguments = [
            operand if known else load(name, operand.dtype)
            for operand, name, known in zip(node.operands, names, fixed, strict=False)
        ]
        body = (self._of_floats if node.operands[0].dtype == F32 else OF_INTEGERS)[node.function](*arguments)
        name = self._function(body, node.function, width, [own for own in arguments if own.function == LOAD])
        return f"{name}({', '.join(bare(text) for text, known in zip(operands, fixed, strict=True) if not known)})"

    def _converted(self, value: str, source: DType, target: DType, width: int) -> str:
        dialect = self.dialect
        if target == BOOL:
            zero = Expr(CONSTANT, source, value=0)
            test = self._applied(Expr("equal", BOOL, (zero, zero)), [value, self._literal(zero, width)], width)
            return f"({test} ^ 1)"
        if lane_type(source) == lane_type(target):
            return value
        if target.itemsize == 8:
            return self._on_pairs(f"from_{lane_type(source)}", [value], S32)
        if source.itemsize == 8 and target == F32:
            return self._on_pairs("to_float", [value], source)
        low_word = dialect.swizzle(value, 2, [0]) if source.itemsize == 8 else bare(value)
        return dialect.convert(low_word, lane_type(target), width)

    def _wrapped(self, value: str, node: Expr, width: int) -> str:
        """Brings a lane back into the range of a narrow integer type."""
        bits = 8 * node.dtype.itemsize
        if bits >= 32 or node.dtype == BOOL or node.function not in _OVERFLOWING:
            return value
        low = f"({value} & {2**bits - 1})"
        return low if node.dtype.kind == "u" else f"(({low} ^ {2 ** (bits - 1)}) - {2 ** (bits - 1)})"

    def _on_pairs(self, function: str, operands: list[str], dtype: DType) -> str:
        if function in ("and", "or", "xor"):
            return self._primitive(function, operands, 1)
        signed = "signed_" * (dtype.kind == "i" and function in ("less", "shift_right", "to_float"))
        name = f"pair_{signed}{function}"
        self.dialect.helper(name, name, template="macros/pairs.jinja")
        return f"{name}({', '.join(map(bare, operands))})"


def _may_cancel(node: Expr) -> bool:
    """A shader compiler would make `x * k - mean * k` of `(x - mean) * k`, which loses what the difference keeps."""
    if node.dtype != F32 or node.function not in ("add", "sub"):
        return False
    return node.function == "sub" or any(
        own.function == CONSTANT and abs(own.value) > _HARMLESS_SHIFT for own in node.operands
    )


def _is_float_choice(node: Expr) -> bool:
    """A choice between floats by a comparison of floats, which a dialect writes so that no NaN is lost."""
    condition = node.operands[0] if node.function == SELECT and node.dtype == F32 else None
    return condition is not None and condition.function == "less" and condition.operands[0].dtype == F32


def bare(text: str) -> str:
    """Without parentheses that enclose the whole of it."""
    depth = 0
    for bracket in re.finditer(r"[()]", text) if text.startswith("(") else ():
        depth += 1 if bracket[0] == "(" else -1
        if depth == 0:
            return text[1:-1] if bracket.end() == len(text) else text
    return text
