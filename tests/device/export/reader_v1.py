"""Runs an OpenCL export from its manifest, knowing only what the manual of release 0.1 said of that."""

import json

import numpy as np
import pyopencl as cl


def run_manifest(folder, inputs):
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["format"], manifest["version"]) == ("kernwright-export", 1)
    context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
    queue, buffers, given = cl.CommandQueue(context), {own["name"]: own for own in manifest["buffers"]}, iter(inputs)
    memory = {}
    for name, own in buffers.items():
        if own["role"] != "view":
            content = _content(folder, own, given)
            memory[name] = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=content)
    for launch in manifest["launches"]:
        program = cl.Program(context, (folder / launch["file"]).read_text()).build("-w")
        passed = [(own["kind"], buffers[own["buffer"]]) for own in launch["arguments"]]
        arguments = [
            np.uint64(own["offset"]) if kind == "offset" else memory[own.get("base", own["name"])]
            for kind, own in passed
        ]
        cl.Kernel(program, launch["kernel"])(queue, launch["grid"], launch["local"], *arguments)
    outputs = {name: np.empty(own["shape"], own["dtype"]) for name, own in buffers.items() if own["role"] == "output"}
    for name, values in outputs.items():
        cl.enqueue_copy(queue, values, memory[name])
    return list(outputs.values())


def _content(folder, buffer, inputs):
    if buffer["role"] == "input":
        return next(inputs)
    if buffer["role"] == "table":
        return np.array(buffer["values"], buffer["dtype"])
    if buffer["role"] == "weights":
        return np.fromfile(folder / buffer["file"], np.uint8, buffer["bytes"], offset=buffer["file_offset"])
    assert buffer["role"] in ("output", "scratch", "prepared")
    return np.zeros(buffer["bytes"], np.uint8)
