"""Workloads as data, and benchmarks."""
