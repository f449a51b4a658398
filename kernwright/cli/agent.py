from pathlib import Path

import click

from kernwright.native.agent import agent_files
from kernwright.store.files import write_files


@click.command()
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), required=True, help="The folder.")
def agent(output: Path) -> None:
    """Write the C sources of the agent, through which --agent reaches a phone or a board that has no Python.

    `make -C DIR` builds DIR/kernwright-agent, and `make -C DIR CC=...` builds it for another machine.

    \b
    Example:
      kernwright agent -o agent
    """
    files = {output / name: text for name, text in sorted(agent_files().items())}
    write_files(files)
    for path in files:
        click.echo(path)
