"""Search, measurement and verification. `search` also stands alone."""

from kernwright.tuner.strategy import search

__all__ = ["search"]
