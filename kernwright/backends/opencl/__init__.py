"""The OpenCL back end: the one package that imports pyopencl."""

from kernwright.backends.opencl.device import DRIVER_ERRORS, Array, device_of, list_devices

__all__ = ["DRIVER_ERRORS", "Array", "device_of", "list_devices"]
