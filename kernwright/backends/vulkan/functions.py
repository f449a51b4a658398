"""The Vulkan entry points that the back end calls, as bare function pointers. docs/vulkan.md says why."""

import ctypes
from collections.abc import Callable
from typing import Any

from kernwright.backends.vulkan.structs import C_TYPES, array
from kernwright.core.errors import DeviceError

#: r for a function that gives a VkResult, then the parameters in the letters of `C_TYPES`.
SIGNATURES = {
    "AllocateCommandBuffers": "r ppp",
    "AllocateDescriptorSets": "r ppp",
    "AllocateMemory": "r pppp",
    "BeginCommandBuffer": "r pp",
    "BindBufferMemory": "r pqqq",
    "CmdBindDescriptorSets": "- piquupup",
    "CmdBindPipeline": "- piq",
    "CmdCopyBuffer": "- pqqup",
    "CmdDispatch": "- puuu",
    "CmdPipelineBarrier": "- puuuupupup",
    "CmdPushConstants": "- pquuup",
    "CmdResetQueryPool": "- pquu",
    "CmdWriteTimestamp": "- puqu",
    "CreateBuffer": "r pppp",
    "CreateBufferView": "r pppp",
    "CreateCommandPool": "r pppp",
    "CreateComputePipelines": "r pquppp",
    "CreateDebugUtilsMessengerEXT": "r pppp",
    "CreateDescriptorPool": "r pppp",
    "CreateDescriptorSetLayout": "r pppp",
    "CreateDevice": "r pppp",
    "CreateFence": "r pppp",
    "CreateInstance": "r ppp",
    "CreatePipelineCache": "r pppp",
    "CreatePipelineLayout": "r pppp",
    "CreateQueryPool": "r pppp",
    "CreateShaderModule": "r pppp",
    "DestroyBuffer": "- pqp",
    "DestroyBufferView": "- pqp",
    "DestroyPipeline": "- pqp",
    "DestroyPipelineCache": "- pqp",
    "DestroyQueryPool": "- pqp",
    "DestroyShaderModule": "- pqp",
    "EndCommandBuffer": "r p",
    "EnumerateDeviceExtensionProperties": "r pspp",
    "EnumerateInstanceLayerProperties": "r pp",
    "EnumeratePhysicalDevices": "r ppp",
    "FreeMemory": "- pqp",
    "GetBufferMemoryRequirements": "- pqp",
    "GetDeviceProcAddr": "p ps",
    "GetDeviceQueue": "- puup",
    "GetFenceStatus": "r pq",
    "GetPhysicalDeviceCooperativeMatrixPropertiesKHR": "r ppp",
    "GetPhysicalDeviceFeatures2": "- pp",
    "GetPhysicalDeviceMemoryProperties": "- pp",
    "GetPhysicalDeviceProperties": "- pp",
    "GetPhysicalDeviceProperties2": "- pp",
    "GetPhysicalDeviceQueueFamilyProperties": "- ppp",
    "GetPipelineCacheData": "r pqpp",
    "GetQueryPoolResults": "r pquuzpqu",
    "MapMemory": "r pqqqup",
    "QueueSubmit": "r pupq",
    "ResetCommandBuffer": "r pu",
    "ResetFences": "r pup",
    "UpdateDescriptorSets": "- pupup",
    "WaitForFences": "r pupuq",
}

SUCCESS = 0
OUT_OF_MEMORY = (-1, -2)
DEVICE_LOST = -4
_ERRORS = {
    -1: "the host is out of memory",
    -2: "the device is out of memory",
    -3: "initialization failed",
    -4: "the device was lost",
    -5: "memory could not be mapped",
    -6: "a layer is missing",
    -7: "an extension is missing",
    -8: "a feature is missing",
    -9: "no driver has Vulkan 1.1",
    -10: "there are too many objects",
}


class VulkanError(DeviceError):
    """A call that the Vulkan loader or driver refused."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class Functions:
    """Each function is an attribute, without its prefix, and is looked up when first used. A failure raises."""

    def __init__(self, find: Callable[[bytes], int | None]) -> None:
        self._find = find
        #: Some call has found the device lost. No later work can be trusted.
        self.lost = False

    def __getattr__(self, name: str) -> Any:
        if name not in SIGNATURES:
            raise AttributeError(name)
        if not (address := self._find(f"vk{name}".encode())):
            raise VulkanError(f"the driver has no vk{name}")
        result, parameters = SIGNATURES[name].split()
        returned = ctypes.c_int32 if result == "r" else C_TYPES.get(result)
        function: Any = ctypes.CFUNCTYPE(returned, *(C_TYPES[letter] for letter in parameters))(address)
        if result == "r":
            function.errcheck = lambda code, *_: code if code >= 0 else self._fail(name, code)
        setattr(self, name, function)
        return function

    def _fail(self, name: str, code: int) -> None:
        self.lost |= code == DEVICE_LOST
        raise VulkanError(f"vk{name} failed: {_ERRORS.get(code, f'error {code}')}", code)


def answer(kind: Any, function: Any, *arguments: Any) -> Any:
    """Calls a function that writes a structure, or a value of the type with this letter, through its last parameter."""
    value = C_TYPES.get(kind, kind)()
    function(*arguments, ctypes.byref(value))
    return value.value if kind in C_TYPES else value


def listed(kind: Any, function: Any, *arguments: Any) -> list[Any]:
    """Calls a function twice: for a count, and for that many items."""
    count = ctypes.c_uint32()
    function(*arguments, ctypes.byref(count), None)
    items = array(kind, [C_TYPES.get(kind, kind)() for _ in range(count.value)])
    function(*arguments, ctypes.byref(count), items)
    return list(items[: count.value])
