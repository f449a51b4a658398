"""The methods that use a device's matrix units."""

from kernwright.algorithms.matmul.cooperative import CooperativeMatrices
from kernwright.algorithms.matmul.method import Method
from kernwright.algorithms.matmul.tensor_cores import TensorCores
from kernwright.algorithms.matmul.warp_groups import WarpGroups


def matrix_units() -> dict[str, Method]:
    """By name, the best guess first."""
    return {"warp_groups": WarpGroups(), "tensor_cores": TensorCores(), "matrices": CooperativeMatrices()}
