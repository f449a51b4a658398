"""Runs plans: the executor, prepared kernels, constants, and the choice of a variant."""
