"""Plans as files that run without Python: kernels, a manifest, and a C library."""
