"""Describe, tune and prepare: the functions that the package exports, and the call path of the operators."""
