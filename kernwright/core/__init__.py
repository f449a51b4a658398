"""Value types and errors. Nothing here needs a device, or more than NumPy."""
