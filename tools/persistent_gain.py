"""Times the CPU's benchmark networks as persistent kernels and as separate launches of the same variants, in turns.

Usage: python tools/persistent_gain.py
"""

import functools

import kernwright
from kernwright.bench import network_suite
from kernwright.bench.timing import Contender, time_interleaved
from kernwright.core.units import duration_text
from kernwright.graph.latency import sample_inputs
from kernwright.runtime.shared_weights import each_call


def compare(case, device):
    with network_suite._model_file(case) as path:
        model = kernwright.load_onnx(path, device=device)
    instance, arrays = model._prepared(sample_inputs(model))
    forms = {"separate": instance.layer_by_layer(), "persistent": instance.loaded}
    runs = {name: Contender.on(device, functools.partial(own.executor.run, arrays)) for name, own in forms.items()}
    seconds = time_interleaved(runs, rounds=21)
    sides = (f"{len(each_call(own.plan))} launches, {duration_text(seconds[name])}" for name, own in forms.items())
    print(f"{case.config_id}: {' against '.join(sides)}; gain {seconds['separate'] / seconds['persistent']:.2f}")


if __name__ == "__main__":
    cpu = kernwright.get_device("cpu")
    for network in network_suite.cases(on_cpu=True):
        compare(network, cpu)
