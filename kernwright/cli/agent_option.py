"""--agent. While a command that was given it runs, every choice of a device is among the agent's."""

from typing import Any

import click

from kernwright.backends.discovery import through_agent


def _choose_agent(context: click.Context, _: click.Parameter, command: str | None) -> None:
    if command is not None:
        context.with_resource(through_agent(command))


_SETTINGS: dict[str, Any] = {
    "metavar": "COMMAND",
    "expose_value": False,
    "callback": _choose_agent,
    "help": 'Use the devices of the agent that this starts, such as "ssh board ./kernwright-agent".',
}

agent_option = click.option("--agent", **_SETTINGS)
AGENT_OPTION = click.Option(["--agent"], **_SETTINGS)
