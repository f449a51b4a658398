from pathlib import Path

import click

from kernwright.cli.output import json_option, print_json
from kernwright.report.files import written
from kernwright.report.formats import WRITERS, format_of
from kernwright.report.merging import merge
from kernwright.report.reading import read_export
from kernwright.runtime.database import Database


@click.group()
def db() -> None:
    """Look at the tuning records, move them between machines, and drop stale ones.

    \b
    Example:
      kernwright db list
    """


@db.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--format",
    "form",
    type=click.Choice(list(WRITERS), case_sensitive=False),
    help="By default csv for FILE.csv, t4 for FILE.t4.json, and else json, which is the one that import reads.",
)
@click.option("--winners-only", is_flag=True, help="Leave the trials out.")
def export(file: Path, form: str | None, winners_only: bool) -> None:
    """Write the records and their trials to FILE, gzipped if its name ends in .gz.

    \b
    Example:
      kernwright db export board.json.gz
    """
    with Database().reading() as tables, written(file) as output:
        WRITERS[form or format_of(file)](tables, output, not winners_only)
    click.echo(f"Wrote {file}", err=True)


@db.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@json_option
def import_(file: Path, as_json: bool) -> None:
    """Merge the records and trials of an exported FILE into the database.

    \b
    Example:
      kernwright db import board.json.gz
    """
    merged = merge(read_export(file), Database())
    if as_json:
        print_json(merged._asdict())
        return
    click.echo(
        f"Records: {merged.new_records:,} new, {merged.replaced_records:,} replaced, "
        f"{merged.kept_records:,} already here or bettered.\n"
        f"Trials: {merged.new_trials:,} new, {merged.known_trials:,} already here."
    )
