"""The names that an operator written against version 0.1 imports from here."""

from kernwright.algorithms.tiling import Staged, Tiled, Tiling

__all__ = ["Staged", "Tiled", "Tiling"]
