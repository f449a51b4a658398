"""The Vulkan loader, and the process's one instance."""

import ctypes
import functools
import os
import sys
from typing import Any

from kernwright.backends.vulkan import structs
from kernwright.backends.vulkan.functions import Functions, VulkanError, answer, listed
from kernwright.backends.vulkan.structs import array
from kernwright.core.errors import DeviceError

VULKAN_1_1 = 1 << 22 | 1 << 12
HOW_TO_GET_A_DRIVER = (
    "Vulkan needs a driver with Vulkan 1.1: the GPU maker's, or Mesa's, which also has one for the CPU "
    "(on Debian: sudo apt-get install mesa-vulkan-drivers)."
)
_HOW_TO_GET_A_LOADER = "Vulkan needs its loader, {} (on Debian: sudo apt-get install libvulkan1 mesa-vulkan-drivers)."
_LOADERS = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib", "android": "libvulkan.so"}

_VALIDATION_LAYER = b"VK_LAYER_KHRONOS_validation"
_SYNCHRONIZATION_CHECKS = 4
_WARNINGS_AND_ERRORS, _VALIDATION_MESSAGES = 0x1100, 0x2
_Callback = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_void_p)


class Instance:
    """With `validate`, the validation layers check every call, and leave what they find in `complaints`."""

    def __init__(self, validate: bool) -> None:
        self.complaints: list[str] = []
        application = structs.ApplicationInfo(pEngineName=b"Kernwright", apiVersion=VULKAN_1_1)
        request = structs.InstanceCreateInfo(pApplicationInfo=application, **(_validation() if validate else {}))
        try:
            self.handle = answer("p", _functions(None).CreateInstance, ctypes.byref(request), None)
        except VulkanError as error:
            raise VulkanError(f"{HOW_TO_GET_A_DRIVER} Here {error}.") from None
        self.vk = _functions(self.handle)
        if validate:
            self._listen()

    def physical_devices(self) -> list[int]:
        try:
            return listed("p", self.vk.EnumeratePhysicalDevices, self.handle)
        except VulkanError:  # The loader takes it for a failure when drivers are installed and none has a device.
            return []

    def _listen(self) -> None:
        def hear(severity: int, kind: int, data: int, _: int) -> int:
            message = structs.DebugUtilsMessengerCallbackDataEXT.from_address(data).pMessage
            self.complaints.append(message.decode(errors="replace"))
            return 0

        self._callback = _Callback(hear)
        request = structs.DebugUtilsMessengerCreateInfoEXT(
            messageSeverity=_WARNINGS_AND_ERRORS,
            messageType=_VALIDATION_MESSAGES,
            pfnUserCallback=ctypes.cast(self._callback, ctypes.c_void_p).value,
        )
        answer("q", self.vk.CreateDebugUtilsMessengerEXT, self.handle, ctypes.byref(request), None)


@functools.cache
def open_instance() -> Instance:
    return Instance(validate=os.environ.get("KERNWRIGHT_VULKAN_VALIDATE", "0") not in ("", "0"))


def has_validation_layers() -> bool:
    layers = listed(structs.LayerProperties, _functions(None).EnumerateInstanceLayerProperties)
    return any(layer.layerName == _VALIDATION_LAYER for layer in layers)


def _validation() -> dict[str, Any]:
    if not has_validation_layers():
        raise DeviceError(
            "KERNWRIGHT_VULKAN_VALIDATE is set, and the validation layers are missing "
            "(on Debian: sudo apt-get install vulkan-validationlayers)"
        )
    checks = array("i", [_SYNCHRONIZATION_CHECKS])
    return {
        "pNext": structs.ValidationFeaturesEXT(enabledValidationFeatureCount=1, pEnabledValidationFeatures=checks),
        "enabledLayerCount": 1,
        "ppEnabledLayerNames": array("s", [_VALIDATION_LAYER]),
        "enabledExtensionCount": 2,
        "ppEnabledExtensionNames": array("s", [b"VK_EXT_debug_utils", b"VK_EXT_validation_features"]),
    }


def _functions(instance: int | None) -> Functions:
    name = _LOADERS.get(sys.platform, "libvulkan.so.1")
    try:
        find = ctypes.CDLL(name).vkGetInstanceProcAddr
    except OSError:
        raise VulkanError(_HOW_TO_GET_A_LOADER.format(name)) from None
    find.restype, find.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_char_p]
    return Functions(functools.partial(find, instance))
