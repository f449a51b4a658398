from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kernwright.algorithms.variants import Variants
from kernwright.api.spelling import is_custom, parse_value
from kernwright.backends.discovery import get_device
from kernwright.bench.workloads import WorkloadLayer, built_in_workloads, load_layers
from kernwright.cli.models import MODEL_OPTIONS, read_network
from kernwright.cli.operators import OperatorGroup
from kernwright.cli.output import json_option
from kernwright.cli.tuned import Outcome, Outcomes
from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import InvalidArgumentError
from kernwright.core.problem import Problem
from kernwright.operators import REGISTRY
from kernwright.operators.common.arguments import integer
from kernwright.report.wording import printable
from kernwright.tuner.budget import Budget

if TYPE_CHECKING:
    from kernwright.graph.passes.lowering import Schedule

_WORKLOAD_OPTIONS = (
    click.Option(["--batch"], metavar="SIZES", help="Batch sizes, such as 1,8,64.  [default: 1]"),
    click.Option(["--dtype"], metavar="TYPE", help="The type of every layer that names none of its own."),
    click.Option(["--layout"], metavar="nchw|nhwc", help="Convert every layer to this layout."),
)


class _TuneTargets(OperatorGroup):
    """Takes workloads as well as operators."""

    target = "OPERATOR|WORKLOAD|MODEL.onnx"

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_options(ctx, formatter)
        with formatter.section("Workloads (these also take --batch, --dtype and --layout)"):
            formatter.write_text(", ".join([*built_in_workloads(), "FILE.toml"]))

    def model_command(self, spelled: str) -> click.Command:
        def run(batch: str | None, **options: Any) -> None:
            sizes = None if batch is None else parse_value("batch", batch)
            listed = sizes if isinstance(sizes, tuple) and sizes else [sizes]
            _tune_model(
                Path(spelled), [None] if batch is None else [integer("batch", own) for own in listed], **options
            )

        description = (
            f"Pick a model's layout, and tune its layers.\n\n\b\nExample:\n  kernwright tune {spelled} --seconds 120"
        )
        params = [_WORKLOAD_OPTIONS[0], *MODEL_OPTIONS, *self.shared]
        return click.Command(spelled, callback=run, params=params, help=description)

    def target_command(self, spelled: str) -> click.Command:
        if spelled.lower().replace("-", "_") in REGISTRY or is_custom(spelled):
            return super().target_command(spelled)
        if not (spelled.lower() in built_in_workloads() or spelled.lower().endswith(".toml") or Path(spelled).exists()):
            raise InvalidArgumentError(
                f"{spelled!r} is no operator ({', '.join(REGISTRY)}, FILE.py:NAME) "
                f"and no workload ({', '.join(built_in_workloads())}, FILE.toml)"
            )

        def run(batch: str | None, dtype: str | None, layout: str | None, **options: Any) -> None:
            sizes = 1 if batch is None else parse_value("batch", batch)
            _tune(load_layers(spelled, sizes if isinstance(sizes, tuple) else [sizes], dtype, layout), **options)

        description = f"Tune each layer of a workload.\n\n\b\nExample:\n  kernwright tune {spelled} --seconds 120"
        return click.Command(spelled, callback=run, params=[*_WORKLOAD_OPTIONS, *self.shared], help=description)


@click.command(cls=_TuneTargets)
@click.option("--trials", type=int, metavar="N", help="Configs to measure for each layer, earlier runs included.")
@click.option("--seconds", type=float, metavar="S", help="Time for this run, over all of its layers.")
@click.option("--device", help="gpu, cpu, vulkan, gles, an index or a part of a name.")
@click.option("--retune", is_flag=True, help="Set earlier trials aside.")
@click.option("--seed", type=click.IntRange(0), metavar="N", default=0, help="Varies the order of the search.")
@click.option("--scheduler", metavar="ADDRESS", help="Tune on the devices of this Dask cluster.")
@json_option
def tune(problem: Problem, **options: Any) -> None:
    """Find and record the fastest kernels for an operator, a workload or an ONNX model.

    Every candidate is checked against a reference. With neither --trials nor --seconds, each search ends when it
    stops improving. Ctrl-C keeps what was measured.

    \b
    Examples:
      kernwright tune reorg --x 1x64x26x26 --stride 2 --trials 20
      kernwright tune mobilenet_v2 --batch 1,8,64 --seconds 300
      kernwright tune model.onnx --dtype f16 --seconds 120
    """
    _tune([WorkloadLayer(problem.config_id, problem)], **options)


def _tune_model(path: Path, batches: Sequence[int | None], **options: Any) -> None:
    from kernwright.graph.tuning.session import tune_networks

    budget = Budget(options["trials"], options["seconds"])
    reading = {option.name: options.pop(option.name) for option in MODEL_OPTIONS if option.name}
    networks = {batch or 1: read_network(path, batch=batch, **reading) for batch in batches}
    if options["scheduler"]:
        # A cluster may have several kinds of device, so it tunes both layouts, and each device later picks its own.
        schedules = [(own, batch) for batch, network in networks.items() for own in network.schedules.values()]
        return _tune([layer for own, batch in schedules for layer in _layers_of(own, batch, None)], **options)
    device, outcomes = get_device(options["device"]), Outcomes([])
    try:
        tuned = tune_networks(list(networks.values()), device, budget, options["seed"], options["retune"])
        for batch, network in zip(networks, tuned, strict=True):
            click.echo(f"Tuned {f'batch {batch} ' * (len(networks) > 1)}in {network.schedule.layout}.", err=True)
            outcomes.add_network(device.info, _layers_of(network.schedule, batch, device.info), network)
    finally:
        outcomes.print(options["as_json"])
    return outcomes.conclude()


def _layers_of(schedule: "Schedule", batch: int, device: DeviceInfo | None) -> list[WorkloadLayer]:
    from kernwright.graph.passes.blocks import steps_to_tune

    steps = steps_to_tune(schedule, device)
    names, counts = {step.problem: printable(step.name) for step in reversed(steps)}, Counter(s.problem for s in steps)
    return [WorkloadLayer(names[problem], problem, count, batch) for problem, count in counts.items()]


def _tune(
    layers: Sequence[WorkloadLayer],
    trials: int | None,
    seconds: float | None,
    device: str | None,
    retune: bool,
    seed: int,
    scheduler: str | None,
    as_json: bool,
) -> None:
    budget, outcomes = Budget(trials, seconds), Outcomes(layers)
    problems = [layer.problem for layer in layers for _ in range(layer.count)]
    if scheduler is None:
        finished = _tune_here(problems, device, budget, seed, retune)
    else:
        from kernwright.tuner.cluster.client import tune_on_cluster

        finished = tune_on_cluster(problems, scheduler, device, budget, seed, retune)
    try:
        for info, problem, outcome in finished:
            outcomes.add(info, problem, outcome)
    finally:
        # Whatever ended the run, Ctrl-C included, the layers that were finished are shown.
        outcomes.print(as_json)
    outcomes.conclude()


def _tune_here(
    problems: Sequence[Problem], wanted: str | None, budget: Budget, seed: int, retune: bool
) -> Iterator[tuple[DeviceInfo, Problem, Outcome]]:
    from kernwright.tuner.measure.runner import LocalRunner
    from kernwright.tuner.workload import tune_workload

    device = get_device(wanted)
    if len(set(problems)) == 1:
        # A lone call that the device cannot run is a usage error, as it is for `generate`. In a workload it just fails.
        _ = Variants(problems[0], device.info).default
    with LocalRunner(device) as runner:
        for problem, outcome in tune_workload(problems, runner, budget, seed, retune):
            yield device.info, problem, outcome
