"""Plans as files that run without Python: kernels, a manifest, and for OpenCL a C library."""
