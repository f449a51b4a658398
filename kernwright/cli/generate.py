from collections.abc import Sequence
from pathlib import Path

import click

from kernwright.cli.operators import operator_group
from kernwright.cli.variant import chosen_variant, config_option, device_info, device_option
from kernwright.codegen.kernel import file_suffix
from kernwright.core.problem import Problem
from kernwright.store.files import write_files


@operator_group
@device_option
@config_option
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), help="A folder for the kernels.")
def generate(problem: Problem, device: str | None, config: Sequence[str], output: Path | None) -> None:
    """Print the kernels that an operator would run.

    They are those of the tuned variant if there is one. Standard error names the variant.

    \b
    Example:
      kernwright generate reorg --x 1x26x26x64 --stride 2 --dtype f16 --layout nhwc --config vector_width=4
    """
    info = device_info(device)
    choice = chosen_variant(problem, info, config)
    if output is None:
        click.echo("\n".join(choice.plan.sources.values()), nl=False)
        return
    files = {output / f"{name}{file_suffix(info)}": source for name, source in choice.plan.sources.items()}
    write_files(files)
    for path in files:
        click.echo(path)
