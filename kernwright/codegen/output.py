"""The output's accessor. It applies the epilogue at the final store, so no template knows about it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from kernwright.codegen.access import SCALAR, Accessor, Cursor, Host, Lanes, Offset, Point
from kernwright.codegen.expressions import lane_type
from kernwright.codegen.rounding import before_saturation
from kernwright.codegen.view import View
from kernwright.core.device_info import Feature
from kernwright.core.dtypes import QUANTIZED
from kernwright.core.epilogue import RESULT, Epilogue, Requantization
from kernwright.core.expression import loads_of

#: The tables of a requantization that differs between channels.
MULTIPLIERS, SHIFTS = "multipliers", "shifts"


class Output(Accessor):
    def __init__(self, host: Host, view: View, epilogue: Epilogue, operands: Mapping[str, View]) -> None:
        is_bytes = view.dtype in QUANTIZED and view.dtype == epilogue.expression.dtype
        if is_bytes and host.dialect.device.has(Feature.PTX_MMA) and (whole := before_saturation(epilogue.expression)):
            view, epilogue = replace(view, saturates=True), replace(epilogue, expression=whole)
        super().__init__(host, view)
        self._epilogue, self._operands = epilogue, operands

    def at(self, coordinates: Point | None = None, **more: Offset) -> Cursor:
        return OutputCursor(self.host, self.view, {**(coordinates or {}), **more}, self._epilogue, self._operands)


class OutputCursor(Cursor):
    def __init__(
        self, host: Host, view: View, coordinates: Point, epilogue: Epilogue, operands: Mapping[str, View]
    ) -> None:
        super().__init__(host, view, coordinates)
        self._epilogue = epilogue
        self._operands = {name: Cursor(host, operand, coordinates) for name, operand in operands.items()}
        self._held: dict[str, str] = {}

    def hold_operands(self, prefix: str, lanes: Lanes) -> str:
        """Declares the epilogue's operands ahead of the store, which then need not wait for them."""
        self._held = {name: f"{prefix}_{name}" for name in self._epilogue.operands}
        cursors = {variable: self._operands[name] for name, variable in self._held.items()}
        return "".join(
            f"{self.dialect.const}{self.dialect.type(cursor.scalar, lanes.width)} {variable} = {cursor.load(lanes)};\n"
            for variable, cursor in cursors.items()
        )

    def store(self, variable: str, lanes: Lanes = SCALAR, offsets: Point | None = None, **more: Offset) -> str:
        """Finishes the variable, in place unless that changes its type, then stores it."""
        point = {**(offsets or {}), **more}
        if not self.reaches(lanes, point):
            return ""
        lines = [*self._finish(variable, lanes, point), super().store(self._finished(variable), lanes, point)]
        return "\n".join(["{", *lines, "}"] if self._changes_type else lines)

    def finish(self, variable: str, lanes: Lanes) -> str:
        """The first half of `store`. An operand may be the output itself, so no compiler loads it ahead of a store."""
        return "\n".join(self._finish(variable, lanes, {})) if self.reaches(lanes) else ""

    def store_finished(self, variable: str, lanes: Lanes) -> str:
        return super().store(self._finished(variable), lanes)

    @property
    def _changes_type(self) -> bool:
        expression = self._epilogue.expression
        return lane_type(expression.dtype) != lane_type(loads_of([expression]).get(RESULT, expression).dtype)

    def _finished(self, variable: str) -> str:
        return f"finished_{variable}" if self._changes_type else variable

    def _finish(self, variable: str, lanes: Lanes, point: Point) -> Iterator[str]:
        epilogue, expressions = self._epilogue, self.host.expressions
        loads = self._held or {name: self._operands[name].load(lanes, point) for name in epilogue.operands}
        value = expressions.value(epilogue.expression, "epilogue", lanes.width, {RESULT: variable, **loads})
        if self._changes_type:
            kind = expressions.type(epilogue.expression.dtype, lanes.width)
            yield f"{self.dialect.const}{kind} {self._finished(variable)} = {value};"
        elif value != variable:
            yield f"{variable} = {value};"
        if epilogue.requantization:
            yield f"{variable} = {self._requantized(variable, epilogue.requantization, lanes, point)};"

    def _requantized(self, variable: str, steps: Requantization, lanes: Lanes, point: Point) -> str:
        if MULTIPLIERS in self._operands:
            factors = [self._operands[table].load(lanes, point) for table in (MULTIPLIERS, SHIFTS)]
        else:
            factors = [self.dialect.splat(table[0], "int", lanes.width) for table in (steps.multipliers, steps.shifts)]
        name = f"requantize_{self.dialect.type('int', lanes.width)}"
        function = self.dialect.helper(name, "requantize", steps=steps, width=lanes.width)
        return f"{function}({', '.join([variable, *factors])})"
