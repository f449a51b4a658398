"""The features that kernels can do without, and the user's way to turn them off."""

import os
from dataclasses import replace

from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.errors import invalid

_VARIABLE = "KERNWRIGHT_DISABLE_FEATURES"
_OPTIONAL = (
    Feature.SIZED_INTEGERS,
    Feature.HALF_ARITHMETIC,
    Feature.STORAGE_8BIT,
    Feature.STORAGE_16BIT,
    Feature.SUBGROUP_ARITHMETIC,
    Feature.INTEGER_DOT_PRODUCT,
    Feature.X86_VNNI,
    Feature.TEXEL_BUFFERS,
    Feature.COOPERATIVE_MATRIX,
    Feature.PTX_WGMMA,
)
#: A texture covers a whole buffer, and a network keeps all of its tensors in one. A lower limit would rule that out.
_LEAST_TEXELS = 1 << 26


def usable(info: DeviceInfo) -> DeviceInfo:
    """The description without the features that are turned off, or too limited to be of use."""
    disabled = os.environ.get(_VARIABLE, "").replace(",", " ").split()
    if unknown := next((name for name in disabled if name not in _OPTIONAL), None):
        raise invalid(f"a name in {_VARIABLE}", unknown, f"one of {', '.join(_OPTIONAL)}")
    if info.max_texels < _LEAST_TEXELS:
        disabled.append(Feature.TEXEL_BUFFERS)
    return replace(info, features=tuple(feature for feature in info.features if feature not in disabled))
