"""The `kernwright` command."""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import click

import kernwright
from kernwright.core.errors import InvalidArgumentError, KernwrightError
from kernwright.report.wording import printable

#: Each command is the function of that name in the module of that name, which loads only when it is needed.
_COMMANDS = (
    "quickstart",
    "devices",
    "check",
    "ops",
    "generate",
    "tune",
    "db",
    "report",
    "bench",
    "run",
    "export",
    "agent",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"kernwright.cli.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        with _short_messages():
            return super().invoke(ctx)


class _BadCall(click.ClickException):
    exit_code = 2


@contextlib.contextmanager
def _short_messages() -> Iterator[None]:
    """A usage error exits with 2 and any other failure with 1, without a traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"Warning: {_lines(message)}", file=sys.stderr)
        try:
            yield
        except InvalidArgumentError as error:
            raise _BadCall(_lines(error)) from None
        except BrokenPipeError:
            raise  # click ends quietly when a reader such as `head` has had enough
        except OSError as error:
            raise click.ClickException(
                _lines(f"{error.filename}: {error.strerror}" if error.filename else error)
            ) from None
        except KernwrightError as error:
            raise click.ClickException(_lines(error)) from None
        except MemoryError:
            raise click.ClickException("the host ran out of memory") from None


def _lines(message: object) -> str:
    """A message may quote names from a file, with control characters that the terminal would obey."""
    return "\n".join(map(printable, str(message).split("\n")))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(kernwright.__version__)
def main() -> None:
    """Generate, check and tune neural-network kernels for OpenCL, Vulkan and OpenGL ES devices.

    \b
    Example:
      kernwright tune reorg --x 1x64x26x26 --stride 2 --seconds 10
    """
