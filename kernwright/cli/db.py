from collections import Counter
from functools import partial
from pathlib import Path

import click

from kernwright.cli.output import config_text, json_option, print_json, print_table
from kernwright.core.errors import KernwrightError
from kernwright.core.units import duration_text
from kernwright.report.explanation import Explanation, explain
from kernwright.report.files import written
from kernwright.report.formats import WRITERS, format_of
from kernwright.report.merging import merge
from kernwright.report.pruning import Pruning, drop, find_stale
from kernwright.report.reading import read_export
from kernwright.report.survey import Summary, Survey
from kernwright.report.wording import count_text, gain_text, printable
from kernwright.store.database import Database

device_filter = click.option(
    "--device", help="Only this device's records: gpu, cpu, vulkan, gles, or a part of its name."
)


def announce(message: str) -> None:
    click.echo(message, err=True)


@click.group()
def db() -> None:
    """Look at the tuning records, move them between machines, and drop stale ones.

    \b
    Example:
      kernwright db list
    """


@db.command("list")
@click.argument("prefix", default="")
@device_filter
@json_option
def list_(prefix: str, device: str | None, as_json: bool) -> None:
    """List the winners, and say which are stale: all, or those whose config id starts with PREFIX.

    \b
    Example:
      kernwright db list --device gpu --json
    """
    summaries = Survey(Database(), device).summaries(lambda config_id: config_id.startswith(prefix))
    if as_json:
        print_json([summary.to_json() for summary in summaries])
    elif not summaries:
        announce(f"No record in {Database().path}{f' starts with {prefix!r}' if prefix else ''}.")
    else:
        for key in dict.fromkeys(summary.record.device for summary in summaries):
            rows = [_row(summary) for summary in summaries if summary.record.device == key]
            print_table(("config id", ">default", ">tuned", ">gain", "state", "config"), rows, printable(key))


def _row(summary: Summary) -> tuple[str, ...]:
    record = summary.record
    times = duration_text(record.default_seconds), duration_text(record.seconds), gain_text(summary.gain)
    return printable(record.config_id), *times, summary.validity.state, printable(config_text(record.config))


@db.command()
@click.argument("config_id")
@device_filter
@click.option(
    "--remeasure", is_flag=True, help="Measure the device's limits again, as when it was busy the first time."
)
@json_option
def show(config_id: str, device: str | None, remeasure: bool, as_json: bool) -> None:
    """Explain one problem: its winner, how near that is to the device's limits, what failed, and which knobs mattered.

    Any start of CONFIG_ID that no other shares will do.

    \b
    Example:
      kernwright db show reorg_nchw_f32_1x64x26x26
    """
    survey = Survey(Database(), device)
    config_id = survey.resolve(config_id)
    summaries = {summary.record.device: summary for summary in survey.summaries(lambda other: other == config_id)}
    every = (
        explain(survey.database, config_id, key, summaries.get(key), partial(survey.ceilings, key, announce, remeasure))
        for key in survey.devices
    )
    explanations = [explanation for explanation in every if explanation.summary or explanation.trials]
    if not explanations:
        raise KernwrightError(f"{printable(config_id)} has no record and no trial{' on that device' if device else ''}")
    if as_json:
        print_json([explanation.to_json() for explanation in explanations])
        return
    for position, explanation in enumerate(explanations):
        click.echo("\n" * bool(position) + printable(f"{config_id} on {explanation.device}"))
        _print_explanation(explanation)


def _print_explanation(explanation: Explanation) -> None:
    for name, text in explanation.facts():
        click.echo(f"  {name:<11} {text}")
    if rows := explanation.effect_rows():
        click.echo()
        print_table(("knob", ">importance", "best time with each value"), rows)
    if rows := explanation.failure_rows():
        click.echo()
        print_table(("failure", ">trials", "such as", "reason"), rows)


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
    form = form or format_of(file)
    if form == "json":
        # Where the file is going, the device cannot be measured.
        Survey(Database()).measure_all(announce)
    with Database().reading() as tables, written(file) as output:
        WRITERS[form](tables, output, not winners_only)
    announce(f"Wrote {file}")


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


@db.command()
@click.option("--dry-run", is_flag=True, help="Say what would go, and drop nothing.")
@click.option(
    "--unused", is_flag=True, help="Also drop the binaries that no record runs. Any that is needed is rebuilt."
)
@json_option
def prune(dry_run: bool, unused: bool, as_json: bool) -> None:
    """Drop stale records with their binaries, and damaged binaries. What cannot be checked here is kept.

    \b
    Example:
      kernwright db prune --dry-run
    """
    pruning = find_stale(Database(), unused)
    if not dry_run:
        drop(pruning, Database())
    if as_json:
        print_json(
            {
                "dry_run": dry_run,
                "records": [summary.to_json() for summary in pruning.records],
                "binaries": [{**own._asdict(), "path": str(own.path)} for own in pruning.binaries],
                "unchecked": [summary.to_json() for summary in pruning.unchecked],
            }
        )
    else:
        _print_pruning(pruning, "Would drop" if dry_run else "Dropped")


def _print_pruning(pruning: Pruning, verb: str) -> None:
    if pruning.records:
        rows = ((own.record.config_id, own.record.device, own.validity.reason) for own in pruning.records)
        print_table(("config id", "device", "why it is stale"), ([*map(printable, row)] for row in rows))
    binaries = count_text(len(pruning.binaries), "binary", "binaries")
    kinds = [f"{count} {reason}" for reason, count in Counter(own.reason for own in pruning.binaries).items()]
    size = f" ({', '.join(kinds)}; {sum(own.size for own in pruning.binaries):,} bytes)" if kinds else ""
    click.echo(f"{verb} {count_text(len(pruning.records), 'stale record')} and {binaries}{size}.")
    if pruning.unchecked:
        click.echo(f"Kept {count_text(len(pruning.unchecked), 'record')} that cannot be checked here.")
