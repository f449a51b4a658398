"""Finds the layers of a network that a driver will not run."""

from kernwright.backends.device import Device
from kernwright.core.errors import RefusedError
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.tensor import TensorSpec
from kernwright.graph.linking import Program
from kernwright.runtime.choice import Choice, refuse
from kernwright.runtime.executor import Executor
from kernwright.store.binaries import BinaryCache
from kernwright.store.home import cache_path


def refuse_culprits(program: Program, device: Device, error: RefusedError) -> None:
    """Afterwards, linking gives those layers other variants. Raises `error` if no built-in layer is to blame."""
    choices = {layer.step.problem: layer.choice for layer in program.layers}
    if not [problem for problem, choice in choices.items() if not try_alone(problem, choice, device)]:
        raise error


def try_alone(problem: Problem, choice: Choice, device: Device) -> bool:
    """False if the driver refuses the variant, which `choose` then passes over. A user's own kernel is not tried."""
    try:
        if problem.op.built_in:
            _run_alone(choice.plan, device)
    except RefusedError as error:
        refuse(problem, choice, device.info, error)
        return False
    return True


def _run_alone(plan: Plan, device: Device) -> None:
    """On memory that holds anything, which no built-in kernel minds."""
    arrays = []
    for spec in (buffer.spec for buffer in plan.with_role("input", "output")):
        memory = device.allocate(TensorSpec(len(spec.reach), spec.dtype))
        arrays.append(device.view(memory, spec, -spec.reach.start * spec.itemsize))
    Executor(device, plan, BinaryCache(cache_path())).run(arrays)
    device.finish()
