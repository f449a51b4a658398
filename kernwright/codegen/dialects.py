"""The dialect of each back end."""

from kernwright.codegen.dialect import Dialect
from kernwright.codegen.glsl import GLSL
from kernwright.codegen.opencl import OpenCL
from kernwright.codegen.vulkan import VulkanGLSL

DIALECTS: dict[str, type[Dialect]] = {"opencl": OpenCL, "gles": GLSL, "vulkan": VulkanGLSL}
