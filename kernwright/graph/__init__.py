"""Whole networks: ONNX import, fusion, layout, memory planning and execution."""
