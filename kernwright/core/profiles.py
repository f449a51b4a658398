"""What is believed of each family of devices. A belief picks defaults and orders a search. It never rules a config out.

docs/devices.md says where each figure comes from.
"""

import functools
import math
import re
from typing import NamedTuple


class Profile(NamedTuple):
    name: str
    #: Finds the family in a device's vendor and name.
    pattern: str
    #: The work-items that one instruction serves.
    lanes: int
    #: The most float sums that a work-item keeps in registers beside its operands.
    sums: int
    #: The work-items that keep one compute unit busy. Makers mean very different things by a compute unit.
    unit_items: int
    #: The compute units of a usual device, for an API that does not say.
    usual_units: int
    fast_local_memory: bool
    #: Whether sub-group operations are used without having been tried.
    trusts_subgroups: bool
    #: Whether long unrolled code is safe. Other compilers move all of its loads to the top, and then spill.
    unrolls: bool
    #: The operations for each core that one submission may hold and stay well within a watchdog's time.
    submission_work: float


#: The cost models count in cores: as much of a GPU as this many work-items keep busy.
CORE_ITEMS = 1024

PROFILES = {
    profile.name: profile
    for profile in (
        Profile("mali", r"mali|immortalis|^arm\b", 16, 32, 512, 7, False, True, False, 5e9),
        Profile("adreno", r"adreno|qualcomm", 64, 32, 3072, 2, True, False, False, 5e9),
        Profile("powervr", r"powervr|imagination", 32, 32, 1024, 2, True, False, False, 5e9),
        Profile("videocore", r"v3d|videocore|broadcom", 16, 16, 256, 2, False, False, False, 1e9),
        Profile("intel", r"intel", 16, 32, 128, 24, True, True, False, 2e10),
        Profile("amd", r"\bamd\b|advanced micro|radeon|gfx\d", 64, 64, 1024, 32, True, True, False, 2e10),
        Profile("apple", r"apple", 32, 64, 1024, 8, True, True, False, 2e10),
        Profile("nvidia", r"nvidia|geforce|tegra", 32, 128, 1024, 16, True, True, True, 5e10),
        # Its figures are for a CPU that runs shaders. OpenCL describes a CPU's vectors and registers itself.
        Profile("cpu", r"llvmpipe|softpipe|swiftshader|basic render", 8, 64, 1024, 4, False, True, True, math.inf),
        Profile("unknown", r"", 32, 32, 1024, 16, True, False, False, 5e9),
    )
}


@functools.lru_cache(maxsize=64)
def recognised(vendor: str, name: str, kind: str = "gpu") -> Profile:
    if kind == "cpu":
        return PROFILES["cpu"]
    return next(own for own in PROFILES.values() if re.search(own.pattern, f"{vendor} {name}", re.IGNORECASE))
