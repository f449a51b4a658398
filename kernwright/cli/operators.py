"""Commands that take an operator, whose options come from the operator's own signature."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import click

from kernwright.api.describing import signature_of
from kernwright.api.spelling import describe_spelled, find_operator
from kernwright.cli.agent_option import AGENT_OPTION
from kernwright.cli.models import is_model
from kernwright.core.errors import UnsupportedError
from kernwright.core.problem import Op
from kernwright.operators import REGISTRY


class OperatorGroup(click.Group):
    """A command with one subcommand for each operator. The decorated function runs with the `problem`, and its options.

    Options may stand before or after the operator's name.
    """

    target = "OPERATOR"

    def __init__(
        self, name: str, callback: Callable[..., None], params: list[click.Parameter], **settings: Any
    ) -> None:
        super().__init__(name, options_metavar="", subcommand_metavar=f"{self.target} [OPTIONS]", **settings)
        self.action, self.shared = callback, [*params, AGENT_OPTION]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Moves the operator's name to the front, so that its subcommand parses every option."""
        flags = {name for option in self.shared if getattr(option, "is_flag", False) for name in option.opts}
        flags.update(ctx.help_option_names)
        at = 0
        while at < len(args) and args[at].startswith("-"):
            has_value = "=" in args[at] or (len(args[at]) > 2 and not args[at].startswith("--"))
            at += 1 if has_value or args[at] in flags else 2
        if at < len(args):
            return super().parse_args(ctx, [args[at], *args[:at], *args[at + 1 :]])
        asks_for_help = [name for name in args if name in ctx.help_option_names]
        if args and not asks_for_help:
            raise click.UsageError(f"Missing argument '{self.target}'.", ctx)
        return super().parse_args(ctx, asks_for_help)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        click.Command(self.name, params=self.shared).format_options(ctx, formatter)
        with formatter.section("Operators (each has a --help of its own)"):
            formatter.write_dl(
                [
                    *((op.name, (inspect.getdoc(op) or "").partition("\n")[0]) for op in REGISTRY.values()),
                    ("FILE.py:NAME", "Your own, made with kernwright.custom_op."),
                ]
            )

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(REGISTRY)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self.model_command(cmd_name) if is_model(cmd_name) else self.target_command(cmd_name)

    def model_command(self, spelled: str) -> click.Command:
        raise UnsupportedError(f"{self.name} takes one operator; `export {spelled} -o DIR` writes a model's kernels")

    def target_command(self, spelled: str) -> click.Command:
        op = find_operator(spelled)
        names = list(signature_of(op).parameters)

        def run(dtype: str, constant: Sequence[str], **values: Any) -> None:
            given = {name: value for at, name in enumerate(names) if (value := _argument(values, at)) is not None}
            constants = [name.strip() for listed in constant for name in listed.split(",")]
            self.action(problem=describe_spelled(op, given, dtype, constants), **values)

        common = [*_TENSOR_OPTIONS, *self.shared]
        taken = {"--help", *(name for option in common for name in option.opts)}
        usage = op.usage if op.built_in else " ".join(f"{_spellings(name, taken)[0]} 4096" for name in op.tensors)
        required = "".join(f" {option.opts[0]} out" for option in self.shared if option.required)
        example = f"\b\nExample:\n  kernwright {self.name} {spelled} {usage}{required}"
        description = f"{inspect.getdoc(op) or op.name}\n\n{example}"
        return click.Command(spelled, callback=run, params=[*_options_of(op, taken), *common], help=description)


def operator_group(function: Callable[..., None]) -> OperatorGroup:
    """Makes a command of a function that takes `problem` and click options."""
    return click.command(cls=OperatorGroup)(function)


_TENSOR_OPTIONS = (
    click.Option(
        ["--dtype"],
        default="f32",
        metavar="TYPE",
        show_default=True,
        help="The tensors' type; SHAPE:TYPE overrides it.",
    ),
    click.Option(["--constant"], multiple=True, metavar="TENSOR", help="A tensor that will not change."),
)


def _spellings(name: str, taken: set[str]) -> list[str]:
    """A user's operator may have an argument named like one of the command's own options."""
    prefix = "--arg-" if f"--{name}" in taken else "--"
    return list(dict.fromkeys((prefix + name.replace("_", "-"), prefix + name)))


def _options_of(op: Op, taken: set[str]) -> list[click.Parameter]:
    options: list[click.Parameter] = []
    for at, (name, parameter) in enumerate(signature_of(op).parameters.items()):
        spellings = _spellings(name, taken)
        settings: dict[str, Any] = {"metavar": "SHAPE" if name in op.tensors else "VALUE"}
        if parameter.default is parameter.empty:
            settings["required"] = True
        elif parameter.default is not None:
            settings["help"] = f"[default: {parameter.default}]"
        if isinstance(parameter.default, bool):
            settings.update(is_flag=False, flag_value="true", metavar="[true|false]")
            options.append(click.Option([f"--no{spellings[0][1:]}", f"negated{at}"], is_flag=True, hidden=True))
        options.append(click.Option([*spellings, f"argument{at}"], **settings))
    return options


def _argument(values: dict[str, Any], at: int) -> Any:
    """Takes the text of the operator's argument at this position out of the parsed options."""
    text = values.pop(f"argument{at}")
    return "false" if values.pop(f"negated{at}", False) else text
