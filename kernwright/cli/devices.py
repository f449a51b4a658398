import click

import kernwright
from kernwright.backends.discovery import passed_over
from kernwright.cli.agent_option import agent_option
from kernwright.cli.output import json_option, print_json, print_table
from kernwright.report.wording import printable


@click.command()
@agent_option
@json_option
def devices(as_json: bool) -> None:
    """List the devices that work, the default first, and say why any other was passed over.

    \b
    Example:
      kernwright devices --json > board.json
    """
    # With no device, asking for the default raises the error that says how to get one.
    infos = [device.info for device in kernwright.devices() or [kernwright.get_device()]]
    for reason in passed_over():
        click.echo(f"Passed over: {printable(' '.join(reason.split()))}", err=True)
    if as_json:
        print_json([info.to_json() for info in infos])
        return
    rows = [
        (
            index,
            info.name,
            info.api,
            info.kind,
            info.compute_units,
            f"{info.memory / 2**30:.1f} GiB" if info.memory else "-",
            info.driver,
        )
        for index, info in enumerate(infos)
    ]
    print_table((">#", "name", "API", "kind", ">units", ">memory", "driver"), rows)
