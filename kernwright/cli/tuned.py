"""What `tune` prints: a line for each layer as it ends, then default against tuned."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import click

from kernwright.bench.workloads import WorkloadLayer
from kernwright.cli.output import config_text, fits_on_a_line, print_json, print_table
from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import KernwrightError, TuningError
from kernwright.core.problem import Problem
from kernwright.core.tensor import shape_text
from kernwright.core.units import duration_text

if TYPE_CHECKING:
    from kernwright.graph.tuning.session import TunedNetwork
    from kernwright.tuner.session import TuneResult

#: None if the time ran out before the layer's turn.
Outcome: TypeAlias = "TuneResult | KernwrightError | None"
_Row = dict[str, Any]

_NOTABLE_SLOWDOWN = 1.2
_COLUMNS = ("layer", "input", ">count", ">default", ">tuned", ">gain", ">trials", "config")


class Outcomes:
    """Collects the outcome of each distinct problem on each device."""

    def __init__(self, layers: Sequence[WorkloadLayer]) -> None:
        self._layers = list(layers)
        self._networks: dict[int, TunedNetwork] = {}
        self._distinct = len({layer.problem for layer in layers})
        self._devices: dict[str, dict[Problem, _Row]] = {}

    def add(self, device: DeviceInfo, problem: Problem, outcome: Outcome) -> None:
        done = self._devices.setdefault(device.key, {})
        row = done[problem] = _fields(outcome)
        if row["status"] == "tuned" and self._distinct > 1:
            times = f"{duration_text(row['default_seconds'])} -> {duration_text(row['seconds'])}"
            click.echo(f"[{len(done)}/{self._distinct}] {problem.config_id}: {times}", err=True)

    def add_network(self, device: DeviceInfo, layers: Sequence[WorkloadLayer], network: "TunedNetwork") -> None:
        self._layers += layers
        self._networks.update({layer.batch: network for layer in layers})
        done = self._devices.setdefault(device.key, {})
        done.update({problem: _fields(outcome) for problem, outcome in network.outcomes.items()})

    def print(self, as_json: bool) -> None:
        if as_json and self._devices:
            print_json([row for device in self._devices for row in self._rows(device)])
            return
        for device in self._devices:
            batches = dict.fromkeys(layer.batch for layer in self._layers)
            for batch in batches:
                rows = [row for row in self._rows(device) if row["batch"] == batch]
                if rows:
                    title = device if list(batches) == [1] else f"{device}, batch {batch}"
                    # A network's rows have both forms of each block, so their sum would mean nothing.
                    network = self._networks.get(batch)
                    _print_layers([*map(_cells, rows), *([] if network else _total(rows))], title)
                    if network:
                        click.echo(f"\n{_network_text(network)}")

    def conclude(self) -> None:
        """Says what was left untuned, and raises if a layer failed."""
        rows = [row for device in self._devices for row in self._rows(device)]
        if skipped := sum(row["status"] == "skipped" for row in rows):
            click.echo(f"The time did not reach {skipped} of {len(rows)} layers; give more --seconds.", err=True)
        if unsearched := sum(row["trials"] == 1 for row in rows if len(rows) > 1):
            click.echo(f"For {unsearched} of {len(rows)} layers only the default was timed.", err=True)
        if failed := [row for row in rows if row["status"] == "failed"]:
            reasons = [f"{row['layer']}: {row['error']}" for row in failed]
            heading = f"{len(failed)} of {len(rows)} layers failed"
            raise TuningError(failed[0]["error"] if len(rows) == 1 else "\n".join([heading, *reasons]))

    def _rows(self, device: str) -> Iterator[_Row]:
        """In the workload's order, whatever the order of tuning."""
        done = self._devices[device]
        for layer in (layer for layer in self._layers if layer.problem in done):
            yield {
                "layer": layer.name,
                "operator": layer.problem.op.name,
                "input": list(layer.problem.first_input.shape),
                "batch": layer.batch,
                "count": layer.count,
                "config_id": layer.problem.config_id,
                "device": device,
                **done[layer.problem],
                **_network_fields(self._networks.get(layer.batch)),
            }


def _network_fields(network: "TunedNetwork | None") -> _Row:
    if network is None:
        return {}
    return {"network_seconds_before": network.seconds_before, "network_seconds_after": network.seconds_after}


def _network_text(network: "TunedNetwork") -> str:
    before, after, gain = _times(network.seconds_before, network.seconds_after)
    lines = [f"The whole network took {before} before, and takes {after} now ({gain}), timed in turns."]
    if network.undone:
        lines.append(f"The winners of {network.undone} layers were not kept, since the network was slower with them.")
    if network.slowest_pace > _NOTABLE_SLOWDOWN:
        lines.append(
            f"The device was at times {network.slowest_pace - 1:.0%} slower than at first. "
            "Each candidate was timed in turn with its rival, so that picked no winner."
        )
    return "\n".join(lines)


def _print_layers(rows: Sequence[tuple[object, ...]], title: str) -> None:
    """A narrow terminal gets the configs in a table of their own, where they are not folded into a sliver."""
    if fits_on_a_line(_COLUMNS, rows):
        print_table(_COLUMNS, rows, title)
        return
    print_table(_COLUMNS[:-1], [row[:-1] for row in rows], title)
    click.echo()
    print_table((_COLUMNS[0], _COLUMNS[-1]), [(row[0], row[-1]) for row in rows if row[-1]])


def _fields(outcome: Outcome) -> _Row:
    empty = dict.fromkeys(("status", "config", "seconds", "default_seconds", "gain", "trials", "error"))
    if outcome is None:
        return {**empty, "status": "skipped"}
    if isinstance(outcome, Exception):
        return {**empty, "status": "failed", "error": str(outcome)}
    return {
        **empty,
        "status": "tuned",
        "config": outcome.config,
        "seconds": outcome.seconds,
        "default_seconds": outcome.default_seconds,
        "gain": _gain(outcome.default_seconds, outcome.seconds),
        "trials": len(outcome.trials),
    }


def _gain(default: float | None, tuned: float | None) -> float | None:
    return default / tuned if default and tuned else None


def _times(default: float | None, tuned: float | None) -> tuple[str, str, str]:
    gain = _gain(default, tuned)
    return duration_text(default), duration_text(tuned), f"{gain:.2f}x" if gain else "-"


def _cells(row: _Row) -> tuple[object, ...]:
    verdict = config_text(row["config"]) if row["status"] == "tuned" else row["status"]
    verdict += " (not searched)" * (row["trials"] == 1)
    times = _times(row["default_seconds"], row["seconds"])
    return row["layer"], shape_text(row["input"]), row["count"], *times, row["trials"] or "-", verdict


def _total(rows: Sequence[_Row]) -> list[tuple[object, ...]]:
    """Over the layers that have both times, each as often as it runs."""
    timed = [row for row in rows if row["gain"]]
    if len(timed) < 2:
        return []
    default, tuned = (sum(row["count"] * row[key] for row in timed) for key in ("default_seconds", "seconds"))
    note = "" if len(timed) == len(rows) else f"of {len(timed)} layers"
    return [("total", "", sum(row["count"] for row in timed), *_times(default, tuned), "", note)]
