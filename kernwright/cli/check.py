import platform
from typing import Any

import click

import kernwright
from kernwright.cli.agent_option import agent_option
from kernwright.cli.output import config_text, json_option, print_json
from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import KernwrightError, invalid
from kernwright.operators import ALL_OPERATORS
from kernwright.report.wording import printable
from kernwright.store import verdicts
from kernwright.store.verdicts import Verdict
from kernwright.tuner.device_check import Fault, Findings, check_device
from kernwright.tuner.progress import progress_bar

_REASON_LINES = 12


@click.command()
@click.argument("operators", nargs=-1)
@click.option("--device", help="gpu, cpu, opencl, vulkan, gles, an index or a part of a name.")
@agent_option
@json_option
def check(operators: tuple[str, ...], device: str | None, as_json: bool) -> None:
    """Test every algorithm and feature on a device, and keep what fails from being chosen there.

    It takes a few minutes, and prints a report for a bug tracker. With --json that has the failed kernels' source.
    Name OPERATORS to test only those. The exit status is 1 if a kernel was wrong.

    \b
    Example:
      kernwright check --device vulkan
    """
    if unknown := [name for name in operators if name not in ALL_OPERATORS]:
        raise invalid("the operator", unknown[0], f"one of {', '.join(ALL_OPERATORS)}")
    ops = [ALL_OPERATORS[name] for name in dict.fromkeys(operators or ALL_OPERATORS)]
    with verdicts.passed_over():
        target = kernwright.get_device(device)
        with progress_bar("Checking") as show:
            findings = check_device(target, ops, show)
    verdict = findings.verdict(Verdict.of(target.info) if operators else Verdict(), ops, not operators)
    report = _report(target.info, findings, verdict)
    if as_json:
        print_json(report)
    else:
        click.echo("\n".join(map(printable, _lines(target.info, report))))
    verdict.save(target.info)
    if wrong := sum(not fault.is_refusal for fault in findings.faults):
        raise KernwrightError(f"{wrong} of {report['kernels']} variants failed; what failed is no longer chosen here")


def _report(device: DeviceInfo, findings: Findings, verdict: Verdict) -> dict[str, Any]:
    return {
        "kernwright": kernwright.__version__,
        "host": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "device": device.to_json(),
        "kernels": len(findings.passed) + len(findings.faults),
        "failures": list(map(_failure, findings.faults)),
        "disabled_features": list(verdict.features),
        "barred_algorithms": [list(own) for own in verdict.algorithms],
    }


def _failure(fault: Fault) -> dict[str, Any]:
    job, outcome, plan = fault.checked[:3]
    return {
        "config_id": job.problem.config_id,
        "config": job.config,
        "status": outcome.status,
        "reason": outcome.reason,
        "feature": fault.feature,
        "problem": job.problem.to_json(),
        "sources": plan.sources if plan else {},
    }


def _lines(device: DeviceInfo, report: dict[str, Any]) -> list[str]:
    """Markdown that reads as well unrendered."""
    lines = [
        f"## Kernwright {report['kernwright']} on {device.key}",
        "",
        f"- Device: {device.vendor}, {device.kind}, {device.api}, profile {device.beliefs.name}",
        f"- Driver: {device.driver}",
        f"- Features: {', '.join(device.features) or 'none'}",
        f"- Host: {report['host']}",
        f"- Result: {report['kernels'] - len(report['failures'])} of {report['kernels']} variants are right",
    ]
    lines += [f"- Turned off: the feature {name}" for name in report["disabled_features"]]
    lines += [f"- Turned off: {name} for {op} on {dtype}" for op, dtype, name in report["barred_algorithms"]]
    for failure in report["failures"]:
        lines += ["", f"### {failure['status']}: {failure['config_id']}", "", config_text(failure["config"])]
        lines += [f"It is right without {failure['feature']}."] * bool(failure["feature"])
        lines += ["", *(f"    {line}" for line in failure["reason"].splitlines()[:_REASON_LINES])]
    return lines
