"""Turns templates into complete kernels, in OpenCL C or GLSL ES."""
