"""Plans of one-line Vulkan shaders on single numbers, for tests of the back end itself."""

from kernwright.backends.vulkan.device import VulkanDevice
from kernwright.core.plan import Argument, Buffer, Launch, Plan
from kernwright.core.tensor import TensorSpec

SHADER = """#version 450
layout(local_size_x = 1) in;
layout(binding = 0) readonly buffer x_block { int x[]; };
layout(binding = 1) buffer y_block { int y[]; };
layout(push_constant) uniform offsets { int x_offset; int y_offset; };
void main() { y[y_offset] = %s; }
"""
ONE = TensorSpec(1, "int32")


def launch(value, source="x", target="y"):
    arguments = tuple(Argument(kind, name) for name in (source, target) for kind in ("buffer", "offset"))
    return Launch("by_hand", SHADER % value, arguments, (1, 1), (1, 1))


def plan_of(*launches, more=()):
    return Plan((Buffer("x", "input", ONE), Buffer("y", "output", ONE), *more), launches)


def opened_again(device):
    """For a test that counts the device's objects or breaks it."""
    return VulkanDevice(device._instance, device._description, device._compiler, device.address)
