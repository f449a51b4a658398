"""A network's layers in the order in which they run, each with the time that it takes now."""

from typing import NamedTuple

from kernwright.core.problem import Problem
from kernwright.graph.inspection import layer_seconds
from kernwright.graph.latency import sample_inputs
from kernwright.graph.model import Model
from kernwright.report.wording import printable


class LayerRow(NamedTuple):
    name: str
    problem: Problem
    launches: int
    origin: str
    seconds: float


class NetworkTable(NamedTuple):
    name: str
    device: str
    layout: str
    layers: list[LayerRow]

    @staticmethod
    def of(name: str, model: Model) -> "NetworkTable":
        """Times every layer. The records would not do, since shares of the tuned layers alone mislead."""
        rows = [
            LayerRow(printable(layer.step.name), layer.step.problem, len(layer.launches), layer.choice.origin, seconds)
            for layer, seconds in layer_seconds(model, sample_inputs(model))
        ]
        return NetworkTable(printable(name), model.device.info.key, model.layout, rows)

    @property
    def seconds(self) -> float:
        return sum(layer.seconds for layer in self.layers)

    @property
    def tuned(self) -> int:
        return sum(layer.origin == "tuned" for layer in self.layers)
