from kernwright.algorithms.variants import Variants
from kernwright.core.records import Record
from kernwright.graph.network import Network
from kernwright.store.database import Database
from tests.examples import CPU, GPU
from tests.graphs import Sketch, small_network


def network():
    net = Sketch(1, 3, 8, 8)
    y = net("LRN", net("LRN", net.x, size=5), size=3)
    return Network.read(net.model(net("GlobalAveragePool", y)))


def record(steps, seconds):
    for step in steps:
        variants = Variants(step.problem, GPU)
        config = variants.configs()[1]
        entry = Record(step.problem.config_id, GPU.key, GPU.driver, config, variants.plan(config).hash, seconds, 1.0, 2)
        Database().add(step.problem, GPU, entry)


def test_the_untuned_guess():
    assert [network().program(device).layout for device in (GPU, CPU)] == ["NCHW", "NHWC"]
    assert Network.read(small_network()[0], dtype="f16").program(GPU).layout == "NHWC"


def test_the_records_remember_the_layout():
    own = network()
    planar, by_pixel = (own.schedules[layout].steps for layout in ("NCHW", "NHWC"))
    assert own.program(GPU).layout == "NCHW"
    record(by_pixel[:1], 0.1)
    assert own.program(GPU).layout == "NHWC"
    record(planar, 0.2)
    program = own.program(GPU)
    assert (program.layout, {layer.choice.origin for layer in program.layers}) == ("NCHW", {"tuned"})
    record(by_pixel[1:], 0.1)
    assert own.program(GPU).layout == "NHWC"
