from pathlib import Path

import click

from kernwright.cli.db import announce, device_filter
from kernwright.core.errors import KernwrightError
from kernwright.report.files import written
from kernwright.report.survey import Survey
from kernwright.runtime.database import Database


@click.command()
@click.argument("prefixes", nargs=-1, metavar="[PREFIX]...")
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
def report(prefixes: tuple[str, ...], output: Path, device: str | None, details: int) -> None:
    """Write one self-contained HTML page about the records: all, or those whose config id has a PREFIX.

    \b
    Example:
      kernwright report -o report.html
    """
    # Importing matplotlib takes a second, which `kernwright --help` must not wait for.
    from kernwright.report.page import render_page

    survey = Survey(Database(), device)
    summaries = survey.summaries(lambda config_id: config_id.startswith(prefixes or ""))
    if prefixes and not summaries:
        raise KernwrightError(f"no record's config id starts with {' or '.join(map(repr, prefixes))}")
    with written(output) as file:
        file.write(render_page(survey, summaries, details, announce))
    click.echo(output)
