"""A network's layers in the order in which they run, each with its recorded time."""

from typing import NamedTuple

from kernwright.core.device_info import DeviceInfo
from kernwright.core.problem import Problem
from kernwright.graph.choices import records_of
from kernwright.graph.network import Network
from kernwright.report.wording import printable


class LayerRow(NamedTuple):
    name: str
    problem: Problem
    launches: int
    origin: str
    #: None without a record.
    seconds: float | None


class NetworkTable(NamedTuple):
    name: str
    device: str
    layout: str
    layers: list[LayerRow]

    @staticmethod
    def of(name: str, network: Network, device: DeviceInfo) -> "NetworkTable":
        program = network.program(device)
        records = records_of((layer.step.problem for layer in program.layers), device)
        seconds = {problem: record.seconds for problem, record in records.items()}
        rows = [
            LayerRow(printable(step.name), step.problem, len(launches), choice.origin, seconds.get(step.problem))
            for step, choice, launches in program.layers
        ]
        return NetworkTable(printable(name), device.key, program.layout, rows)

    @property
    def seconds(self) -> float:
        return sum(layer.seconds or 0 for layer in self.layers)
