"""The OpenGL ES 3.1 back end. Importing it loads no driver; listing its devices does."""

from typing import Any

from kernwright.backends.device import Address, Device
from kernwright.backends.gles.answers import described
from kernwright.backends.gles.context import Queue
from kernwright.backends.gles.device import GLESDevice
from kernwright.backends.gles.egl import open_displays, quiet_drivers
from kernwright.backends.gles.functions import GLError
from kernwright.backends.gles.memory import Array

__all__ = ["DRIVER_ERRORS", "Array", "advice", "device_of", "list_devices"]

#: What a driver raises when it refuses a launch.
DRIVER_ERRORS = (GLError,)


def list_devices(notes: list[str]) -> list[Device]:
    """Every device that has compute shaders. There is none without PyOpenGL or an EGL library."""
    found: list[Device] = []
    with quiet_drivers():
        for position, display in open_displays():
            try:
                queue = Queue(display)
                description = described(queue)
            except GLError as error:
                notes.append(f"gles: display {position} did not start: {error}")
                continue
            if description is None:
                notes.append(f"gles: display {position} is older than OpenGL ES 3.1, and has no compute shaders")
                continue
            # Mesa answers with its software renderer for every card that it has no driver for.
            if description.info.kind != "cpu" or all(description.info != device.info for device in found):
                found.append(GLESDevice(queue, description, Address("gles", (position,))))
    return found


def advice() -> str:
    return (
        "OpenGL ES needs PyOpenGL (pip install 'kernwright[gles]') and an EGL driver with OpenGL ES 3.1 "
        "(on Debian: sudo apt-get install libegl1 libegl-mesa0 libgles2 libgl1-mesa-dri)."
    )


def device_of(argument: str, array: Any) -> Device:
    device: Device = array._device
    return device
