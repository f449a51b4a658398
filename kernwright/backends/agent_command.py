"""The command that starts an agent. It comes from the caller alone: as an argument, an option or a variable."""

import os
import shlex
from collections.abc import Sequence
from typing import Any

from kernwright.core.errors import invalid

VARIABLE = "KERNWRIGHT_AGENT"
_EXPECTED = "a command that starts the agent, such as ssh board ./kernwright-agent"


def parse_command(argument: str, command: Any) -> tuple[str, ...]:
    """Text is split into words as a shell would split it, but no shell runs it."""
    try:
        if isinstance(command, str):
            # On Windows a backslash belongs to a path.
            words = shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
        elif isinstance(command, Sequence | os.PathLike):
            words = [os.fsdecode(word) for word in (command if isinstance(command, Sequence) else [command])]
        else:
            words = []
    except (ValueError, TypeError) as error:
        raise invalid(argument, command, f"{_EXPECTED} ({error})") from None
    if not (words and words[0]) or any("\0" in word for word in words):
        raise invalid(argument, command, _EXPECTED)
    return tuple(words)
