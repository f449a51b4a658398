from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from kernwright.backends.device import Device
from kernwright.backends.discovery import get_device
from kernwright.bench import network_suite
from kernwright.bench.overhead import measure_overhead
from kernwright.bench.peers import installed_peers
from kernwright.bench.results import Case, Results, summary
from kernwright.bench.running import measure_cases, tune_cases
from kernwright.bench.suites import SUITES
from kernwright.cli.agent_option import agent_option
from kernwright.cli.output import json_option, print_json, print_table
from kernwright.core.errors import invalid
from kernwright.core.problem import Problem
from kernwright.core.units import duration_text
from kernwright.store.home import database_path

_ARITHMETIC_SUITES = ("gemm", "conv", "attention", "integers")


@click.command()
@click.argument(
    "suite", type=click.Choice([*SUITES, network_suite.NAME, "overhead"], case_sensitive=False), metavar="SUITE"
)
@click.option("--device", help="gpu, cpu, vulkan, gles, an index or a part of a name.")
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    help="Tuning for a case; 0 for none.  [default: 10, on a CPU 30; a network 120]",
)
@click.option(
    "--only", multiple=True, metavar="TEXT", help="Only the cases whose config id has this in it, such as f32."
)
@click.option("--peers", help="The peers to time, joined by commas, or none.  [default: all that are installed]")
@click.option("--again", is_flag=True, help="Time saved cases again. With --seconds, also search further.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="The results file.")
@agent_option
@json_option
def bench(
    suite: str,
    device: str | None,
    seconds: float | None,
    only: Sequence[str],
    peers: str | None,
    again: bool,
    output: Path | None,
    as_json: bool,
) -> None:
    """Tune and time a suite beside the installed peers: memory, unseen, awkward, norms, chains, gemm, conv,
    attention, integers, narrow or networks. The overhead suite times the host's share of a call.

    Every output is checked. Results are saved case by case, and the same command goes on where it stopped.

    \b
    Example:
      kernwright bench memory --only f32 --seconds 5
    """
    chosen, whole = get_device(device), suite == network_suite.NAME
    if chosen.address.agent and (suite == "overhead" or (peers or "none").lower() != "none"):
        raise click.UsageError("The peers and the overhead suite run on the host, so they cannot go through an agent.")
    installed = [] if chosen.address.agent else network_suite.installed_peers() if whole else installed_peers()
    peer_names = _peer_names(peers, installed)
    if suite == "overhead":
        _print_overhead(chosen, as_json)
        return
    problems = _problems(suite, only, chosen)
    path = (
        output or database_path().with_name("bench") / f"{suite}-{''.join(filter(str.isalnum, chosen.info.key))}.json"
    )
    results = _earlier(path, Results(suite, chosen.info.key, chosen.info.driver))
    saved = {case.config_id for case in results.cases}
    waiting = [problem for problem in problems if again or problem.config_id not in saved]
    measured = _networks if whole else _operators
    for case in measured(waiting, chosen, seconds, again and seconds is not None, peer_names):
        results.add(case)
        results.save(path)
        click.echo(f"timed {case.config_id}: {duration_text(case.seconds['tuned'])}", err=True)
    timed = {case.config_id: case for case in results.cases}
    results.cases = [timed[problem.config_id] for problem in problems]
    if as_json:
        print_json(results.to_json())
    else:
        (_print_networks if whole else _print)(results)
    if stale := len(results.stale):
        click.echo(f"Another version timed {stale} of {len(problems)} cases; --again times them anew.", err=True)
    click.echo(f"saved in {path}", err=True)


def _print_overhead(device: Device, as_json: bool) -> None:
    rows = measure_overhead(device)
    if as_json:
        print_json(rows)
        return
    ways = [way for way in rows[0] if way != "operator"]
    headings = [f">{'' if way == 'bare_us' else '+ '}{way.removesuffix('_us')}, µs" for way in ways]
    print_table(["operator", *headings], ([row["operator"], *(f"{row[way]:.1f}" for way in ways)] for row in rows))


def _operators(
    problems: Sequence[Problem], device: Device, seconds: float | None, more: bool, peers: Sequence[str]
) -> Iterator[Case]:
    if seconds != 0:
        for problem in tune_cases(problems, device, seconds or (30 if device.info.kind == "cpu" else 10), more):
            click.echo(f"tuned {problem.config_id}", err=True)
    return measure_cases(problems, device, peers)


def _networks(
    cases: Sequence[network_suite.NetworkCase], device: Device, seconds: float | None, more: bool, peers: Sequence[str]
) -> Iterator[Case]:
    network_suite.compile_peers(cases, device, peers)
    return (network_suite.measure(case, device, 120 if seconds is None else seconds, more, peers) for case in cases)


def _peer_names(given: str | None, installed: list[str]) -> list[str]:
    names = installed if given is None else [name.strip() for name in given.lower().split(",") if name != "none"]
    if not set(names) <= set(installed):
        raise invalid("--peers", given, f"none, or some of those installed: {', '.join(installed)}")
    return names


def _problems(suite: str, only: Sequence[str], device: Device) -> list[Any]:
    on_cpu = device.info.kind == "cpu"
    every: Iterable[Any] = network_suite.cases(on_cpu) if suite == network_suite.NAME else SUITES[suite](on_cpu)
    problems = [problem for problem in every if all(text.lower() in problem.config_id for text in only)]
    if not problems:
        raise invalid("--only", ", ".join(only), f"text that some config id of the {suite} suite has in it")
    return problems


def _earlier(path: Path, fresh: Results) -> Results:
    earlier = Results.load(path) if path.exists() else fresh
    if (earlier.suite, earlier.device) != (fresh.suite, fresh.device):
        raise invalid(
            "--output", str(path), f"a new file: this one holds the {earlier.suite} suite on {earlier.device}"
        )
    return earlier if earlier.driver == fresh.driver else fresh


def _print(results: Results) -> None:
    arithmetic, cases = results.suite in _ARITHMETIC_SUITES, results.cases
    peers = list(dict.fromkeys(name for case in cases for name in case.peers))
    against = ["default", "local size", *([] if arithmetic else ["copy"]), *peers, *(["best peer"] * (len(peers) > 1))]
    headings = [">of copy" if name == "copy" else f">vs {name}" for name in against]
    rows = [*(_row(case, arithmetic, against) for case in cases), *_summary_rows(cases, against)]
    print_table(["case", ">default", ">tuned", ">TFLOP/s" if arithmetic else ">GB/s", *headings], rows, results.device)


def _print_networks(results: Results) -> None:
    peers = list(dict.fromkeys(name for case in results.cases for name in case.peers))
    against = [*peers, *(["best peer"] * (len(peers) > 1))]
    rows = [
        [
            case.config_id + ("" if case.origin == "tuned" else f" ({case.origin})"),
            *(case.config["layout"], case.config["launches"], duration_text(case.seconds["tuned"])),
            *(_ratio_text(name, case.ratio(name)) for name in against),
        ]
        for case in results.cases
    ]
    print_table(["case", "layout", ">launches", ">time", *(f">vs {name}" for name in against)], rows, results.device)


def _row(case: Case, arithmetic: bool, against: Sequence[str]) -> list[str]:
    tuned = case.seconds["tuned"]
    rate = f"{case.flops / tuned / 1e12:.3g}" if arithmetic else f"{case.bytes / tuned / 1e9:.0f}"
    name = case.config_id.rpartition("_")[0] + ("" if case.origin == "tuned" else f" ({case.origin})")
    times = [duration_text(case.seconds["default"]), duration_text(tuned)]
    return [
        name,
        *times,
        rate,
        *(_ratio_text(other, case.ratio(other)) + " (wrong)" * (other in case.wrong) for other in against),
    ]


def _summary_rows(cases: Sequence[Case], against: Sequence[str]) -> Iterator[list[str]]:
    summaries = [summary(cases, name) for name in against]
    for at, label in enumerate(("geometric mean", "worst")):
        yield [
            label,
            "",
            "",
            "",
            *(_ratio_text(name, both and both[at]) for name, both in zip(against, summaries, strict=True)),
        ]


def _ratio_text(name: str, ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.0%}" if name == "copy" else f"{ratio:.2f}"
