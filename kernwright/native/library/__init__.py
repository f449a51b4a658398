"""The C files that run an exported plan on the runtime."""
