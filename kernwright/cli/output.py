"""Results on standard output, as a table or as JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """A column whose heading starts with > is aligned to the right. Cells are plain text, never markup."""
    table = Table(box=box.SIMPLE_HEAD, title=title and Text(title), title_justify="left", show_edge=False)
    for heading in columns:
        numeric = heading.startswith(">")
        table.add_column(
            Text(heading.lstrip(">")), justify="right" if numeric else "left", overflow="fold", no_wrap=numeric
        )
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    if (console := Console()).is_terminal:
        console.print(table)
        return
    # In a pipe nothing is folded, so that ids stay whole.
    with (console := Console(width=10_000)).capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def fits_on_a_line(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> bool:
    """Whether `print_table` would fold no cell."""
    console = Console()
    width = sum(max(len(str(cell)) for cell in column) + 3 for column in zip(columns, *rows, strict=True))
    return not console.is_terminal or width <= console.width


def config_text(config: Mapping[str, Any]) -> str:
    return " ".join(str(value) if name == "algorithm" else f"{name}={value}" for name, value in config.items())
