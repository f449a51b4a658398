"""GLSL for Vulkan: the shaders of OpenGL ES, in a version that has the extensions for the device's features."""

from kernwright.codegen.glsl import GLSL


class VulkanGLSL(GLSL):
    version = "450"
    has_push_constants = True
