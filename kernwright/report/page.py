"""The report: one HTML page that needs no other file, no network and no script."""

from collections.abc import Callable, Sequence
from typing import Any

import jinja2

from kernwright.core.units import duration_text
from kernwright.report import charts, wording
from kernwright.report.explanation import explain
from kernwright.report.network import NetworkTable
from kernwright.report.survey import Summary, Survey


def render_page(
    survey: Survey,
    summaries: Sequence[Summary],
    details: int,
    announce: Callable[[str], None],
    networks: Sequence[NetworkTable] = (),
) -> str:
    """Every record gets a row, and the `details` slowest of each device get a section too."""
    by_device: dict[str, list[Summary]] = {}
    for summary in sorted(summaries, key=lambda summary: -summary.record.seconds):
        by_device.setdefault(summary.record.device, []).append(summary)
    devices = [_device(survey, key, own, details, announce) for key, own in sorted(by_device.items())]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kernwright", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        duration=duration_text, gain=wording.gain_text, rate=wording.rate_text, counted=wording.count_text
    )
    return environment.get_template("page.jinja").render(devices=devices, networks=networks)


def _device(
    survey: Survey, key: str, summaries: Sequence[Summary], details: int, announce: Callable[[str], None]
) -> dict[str, Any]:
    ceilings = survey.ceilings(key, announce)
    explained = [
        explain(survey.database, summary.record.config_id, key, summary, lambda: ceilings)
        for summary in summaries[:details]
    ]
    compared = [(own.record.default_seconds, own.record.seconds) for own in summaries if own.record.default_seconds]
    return {
        "key": key,
        "ceilings": ceilings,
        "summaries": summaries,
        "totals": [sum(times) for times in zip(*compared, strict=True)],
        "chart": charts.limits_chart(summaries, ceilings),
        "details": [(explanation, charts.search_chart(explanation)) for explanation in explained],
    }
