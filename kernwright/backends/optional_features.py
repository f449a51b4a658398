"""The features that kernels can do without, and the user's way to turn them off."""

import os
from dataclasses import replace

from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.errors import invalid
from kernwright.core.profiles import PROFILES
from kernwright.store.verdicts import Verdict

_VARIABLE, _PROFILE = "KERNWRIGHT_DISABLE_FEATURES", "KERNWRIGHT_PROFILE"
OPTIONAL_FEATURES = (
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
    Feature.PERSISTENT_KERNELS,
)
#: A texture covers a whole buffer, and a network keeps all of its tensors in one. A lower limit would rule that out.
_LEAST_TEXELS = 1 << 26


def usable(info: DeviceInfo) -> DeviceInfo:
    """The description without the features that are turned off, failed their check, or are too limited to be of use."""
    disabled = os.environ.get(_VARIABLE, "").replace(",", " ").split()
    if unknown := next((name for name in disabled if name not in OPTIONAL_FEATURES), None):
        raise invalid(f"a name in {_VARIABLE}", unknown, f"one of {', '.join(OPTIONAL_FEATURES)}")
    if info.max_texels < _LEAST_TEXELS:
        disabled.append(Feature.TEXEL_BUFFERS)
    disabled += Verdict.of(info).features
    return _with_profile(replace(info, features=tuple(own for own in info.features if own not in disabled)))


def _with_profile(info: DeviceInfo) -> DeviceInfo:
    """Believes of the device what is believed of a usual one of another family, if the user asks for that."""
    if not (name := os.environ.get(_PROFILE, "").strip().lower()):
        return info
    if name not in PROFILES:
        raise invalid(_PROFILE, name, f"one of {', '.join(PROFILES)}")
    profile, features = PROFILES[name], [own for own in info.features if own != Feature.FAST_LOCAL_MEMORY]
    features += [str(Feature.FAST_LOCAL_MEMORY)] * (profile.fast_local_memory and info.has(Feature.LOCKSTEP))
    return replace(info, profile=name, compute_units=profile.usual_units, features=tuple(features))
