import shlex
from importlib.util import find_spec
from pathlib import Path

import click

from kernwright.core.errors import KernwrightError
from kernwright.store.files import write_file
from kernwright.store.home import cache_path

_LAYERS_SHOWN = 10


@click.command()
@click.option(
    "--network", default="mobilenet_v2", show_default=True, help="Or resnet18, efficientnet_b0, minilm_l6 and others."
)
@click.option("--seconds", type=click.FloatRange(1), default=60, show_default=True, help="Time for tuning.")
@click.option("--device", help="gpu, cpu, vulkan, gles, an index or a part of a name.")
@click.pass_context
def quickstart(context: click.Context, network: str, seconds: float, device: str | None) -> None:
    """Run a real network, check it, tune it, and show where its time goes.

    The network is built here with random weights, so nothing is downloaded. Each step is an ordinary command, which
    works on your own model too.

    \b
    Example:
      kernwright quickstart --network resnet18 --seconds 30
    """
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise KernwrightError("the quickstart needs two more packages: pip install onnx onnxruntime")
    model = _written_model(network)
    steps = {
        "Compile it, run it, and compare every layer with onnxruntime": ["run", model, "--check"],
        "Tune it": ["tune", model, "--seconds", f"{seconds:g}"],
        "See where the time goes": ["run", model, "--top", _LAYERS_SHOWN],
    }
    click.echo(f"Built {network} with random weights.")
    for number, (title, command) in enumerate(steps.items(), 1):
        arguments = [*map(str, command), *(["--device", device] if device else [])]
        click.secho(f"\n{number}. {title}\n$ kernwright {shlex.join(arguments)}\n", bold=True)
        root = context.find_root()
        with root.command.make_context(root.info_name, arguments) as step:
            root.command.invoke(step)
    click.echo(
        "\nThe tuned kernels are kept, and serve every later run. Now try these commands on a model of your own."
    )


def _written_model(network: str) -> Path:
    from kernwright.bench.architectures import build

    content = build(network).SerializeToString()
    path = cache_path() / "models" / f"{network}.onnx"
    write_file(path, content)
    return path
