import inspect

import click

from kernwright.api.describing import signature_of
from kernwright.cli.output import json_option, print_json, print_table
from kernwright.operators import REGISTRY


@click.command()
@json_option
def ops(as_json: bool) -> None:
    """List the operators and their arguments.

    \b
    Example:
      kernwright ops
    """
    listed = [
        {
            "name": op.name,
            "summary": inspect.getdoc(op),
            "tensors": list(op.tensors),
            "parameters": [name for name in signature_of(op).parameters if name not in op.tensors],
            "example": op.usage,
        }
        for op in REGISTRY.values()
    ]
    if as_json:
        print_json(listed)
        return
    rows = [
        (op["name"], op["summary"], ", ".join(op["tensors"] or ()), ", ".join(op["parameters"] or ())) for op in listed
    ]
    print_table(("operator", "what it does", "tensors", "parameters"), rows)
