from pathlib import Path
from typing import Any

import click

from kernwright.backends.discovery import get_device
from kernwright.cli.db import announce, device_filter
from kernwright.cli.models import BATCH_OPTION, MODEL_OPTIONS, is_model, load_model
from kernwright.core.errors import KernwrightError
from kernwright.report.files import written
from kernwright.report.survey import Survey
from kernwright.store.database import Database


@click.command(params=[*MODEL_OPTIONS, BATCH_OPTION])
@click.argument("targets", nargs=-1, metavar="[PREFIX|MODEL.onnx]...")
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), default="report.html", show_default=True
)
@device_filter
@click.option(
    "--details",
    type=click.IntRange(min=0),
    default=100,
    show_default=True,
    help="How many of each device's layers get charts and source, the slowest first.",
)
def report(targets: tuple[str, ...], output: Path, device: str | None, details: int, **options: Any) -> None:
    """Write one self-contained HTML page about the records: all, those whose config id has a PREFIX, or a model's.

    \b
    Example:
      kernwright report -o report.html
    """
    # Importing matplotlib takes a second, which `kernwright --help` must not wait for.
    from kernwright.report.network import NetworkTable
    from kernwright.report.page import render_page

    survey = Survey(Database(), device)
    networks = [
        NetworkTable.of(path.name, load_model(path, get_device(device), **options))
        for path in map(Path, filter(is_model, targets))
    ]
    prefixes = [target for target in targets if not is_model(target)]
    wanted = (*prefixes, *(layer.problem.config_id for network in networks for layer in network.layers))
    summaries = survey.summaries(lambda config_id: config_id.startswith(wanted if targets else ""))
    if prefixes and not summaries:
        raise KernwrightError(f"no record's config id starts with {' or '.join(map(repr, prefixes))}")
    with written(output) as file:
        file.write(render_page(survey, summaries, details, announce, networks))
    click.echo(output)
