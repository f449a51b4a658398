"""Chooses which config to measure next. Knows nothing about kernels, devices or what a knob means."""

from .loop import search
from .policy import Search

__all__ = ["Search", "search"]
