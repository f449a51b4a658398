"""The methods that use a device's matrix units."""

from kernwright.algorithms.matmul.cooperative import CooperativeMatrices
from kernwright.algorithms.matmul.form import Product
from kernwright.algorithms.matmul.method import Method
from kernwright.algorithms.matmul.tensor_cores import TensorCores
from kernwright.algorithms.matmul.warp_groups import WarpGroups


def matrix_units(product: Product) -> dict[str, Method]:
    """By name, the best guess first. Warp groups take steps of 64, most of which a shallow product would waste."""
    wide, narrow = {"warp_groups": WarpGroups()}, {"tensor_cores": TensorCores()}
    first, second = (wide, narrow) if product.sizes[3] > 32 else (narrow, wide)
    return {**first, **second, "matrices": CooperativeMatrices()}
