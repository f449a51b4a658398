"""Commands that take an operator, whose options come from the operator's own signature."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import click

from kernwright.api.describing import signature_of
from kernwright.api.spelling import describe_spelled
from kernwright.core.problem import Op
from kernwright.operators import REGISTRY, find_op


class OperatorGroup(click.Group):
    """A command with one subcommand for each operator. The decorated function runs with the `problem`, and its options.

    Options may stand before or after the operator's name.
    """

    def __init__(
        self, name: str, callback: Callable[..., None], params: list[click.Parameter], **settings: Any
    ) -> None:
        super().__init__(name, params=params, subcommand_metavar="OPERATOR [ITS OPTIONS]", **settings)
        self.action = callback

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(REGISTRY)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self.operator_command(find_op(cmd_name), cmd_name)

    def operator_command(self, op: Op, spelled: str) -> click.Command:
        names = list(signature_of(op).parameters)

        def run(dtype: str, constant: Sequence[str], **values: Any) -> None:
            given = {name: value for at, name in enumerate(names) if (value := values.pop(f"argument{at}")) is not None}
            constants = [name.strip() for listed in constant for name in listed.split(",")]
            self.action(problem=describe_spelled(op, given, dtype, constants), **self.with_earlier_options(values))

        example = f"\b\nExample:\n  kernwright {self.name} {spelled} {op.usage}"
        description = f"{inspect.getdoc(op) or op.name}\n\n{example}"
        return click.Command(spelled, callback=run, params=[*_options_of(op), *self.params], help=description)

    @staticmethod
    def with_earlier_options(values: dict[str, Any]) -> dict[str, Any]:
        """Takes from before the operator's name what was not given after it."""
        context = click.get_current_context()
        assert context.parent is not None
        unset = [name for name in values if context.get_parameter_source(name) is click.core.ParameterSource.DEFAULT]
        return {**values, **{name: context.parent.params[name] for name in unset if name in context.parent.params}}


def operator_group(function: Callable[..., None]) -> OperatorGroup:
    """Makes a command of a function that takes `problem` and click options."""
    return click.command(cls=OperatorGroup)(function)


def _options_of(op: Op) -> list[click.Parameter]:
    options: list[click.Parameter] = []
    for at, (name, parameter) in enumerate(signature_of(op).parameters.items()):
        spellings = dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}"))
        settings: dict[str, Any] = {"metavar": "SHAPE" if name in op.tensors else "VALUE"}
        if parameter.default is parameter.empty:
            settings["required"] = True
        elif parameter.default is not None:
            settings["help"] = f"[default: {parameter.default}]"
        if isinstance(parameter.default, bool):
            settings.update(is_flag=False, flag_value="true", metavar="[true|false]")
        options.append(click.Option([*spellings, f"argument{at}"], **settings))
    return [
        *options,
        click.Option(["--dtype"], default="f32", show_default=True, help="The tensors' type; SHAPE:TYPE overrides it."),
        click.Option(["--constant"], multiple=True, metavar="TENSOR", help="A tensor that will not change."),
    ]
