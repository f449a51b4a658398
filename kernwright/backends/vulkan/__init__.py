"""The Vulkan back end. Importing it loads no driver; listing its devices does."""

from typing import Any

from kernwright.backends.device import Address, Device
from kernwright.backends.vulkan.answers import described
from kernwright.backends.vulkan.compiler import HOW_TO_GET_GLSLANG, find_compiler
from kernwright.backends.vulkan.device import VulkanDevice
from kernwright.backends.vulkan.functions import VulkanError
from kernwright.backends.vulkan.instance import HOW_TO_GET_A_DRIVER, open_instance
from kernwright.backends.vulkan.memory import Array

__all__ = ["DRIVER_ERRORS", "Array", "advice", "device_of", "list_devices"]

#: What a driver raises when it refuses a launch.
DRIVER_ERRORS = (VulkanError,)


def list_devices(notes: list[str]) -> list[Device]:
    """Every device with Vulkan 1.1 and a compute queue. There is none without a loader, a driver and glslang."""
    if (compiler := find_compiler()) is None:
        notes.append(f"vulkan: {HOW_TO_GET_GLSLANG}")
        return []
    try:
        instance = open_instance()
        found = [described(instance, physical, compiler) for physical in instance.physical_devices()]
    except VulkanError as error:
        notes.append(f"vulkan: {error}")
        return []
    notes += [f"vulkan: device {at} lacks Vulkan 1.1 or a compute queue" for at, own in enumerate(found) if not own]
    return [VulkanDevice(instance, own, compiler, Address("vulkan", (at,))) for at, own in enumerate(found) if own]


def advice() -> str:
    """What is missing here, and how to install it."""
    lines = [] if find_compiler() else [HOW_TO_GET_GLSLANG]
    try:
        if not open_instance().physical_devices() or not lines:
            lines.append(HOW_TO_GET_A_DRIVER)
    except VulkanError as error:
        lines.append(str(error))
    return "\n".join(lines)


def device_of(argument: str, array: Any) -> Device:
    device: Device = array._device
    return device
