"""A network is tuned as a whole. Where a time decides, the test supplies it."""

import pytest

import kernwright
from kernwright import InvalidArgumentError
from kernwright.graph.building import Loaded
from kernwright.graph.network import Network
from kernwright.graph.tuning import layouts, session
from kernwright.graph.tuning.race import Race
from kernwright.graph.tuning.workbench import Workbench
from kernwright.store.database import Database
from kernwright.tuner.budget import Budget
from tests.back_ends import device_with
from tests.graphs import Sketch, assert_same
from tests.networks import run_onnxruntime


def two_layers():
    net = Sketch(1, 4, 8, 8)
    return net.model(net("GlobalAveragePool", net("LRN", net("LRN", net.x, size=5), size=5))), net.inputs


def one_layer():
    net = Sketch(64, 96)
    return net.model(net("Softmax", net.x)), net.inputs


@pytest.mark.parametrize("api", ["opencl", pytest.param("gles", marks=pytest.mark.slow), "vulkan"])
def test_later_loads_keep_the_layout_and_the_winners(device, api):
    (graph, inputs), device = two_layers(), device_with(api)
    tuned = kernwright.load_onnx(graph, device=device)
    results = tuned.tune(trials=2)
    later = kernwright.load_onnx(graph, device=device)
    assert later.layout == tuned.layout
    assert {len(result.trials) for result in results} == {2}
    for own in (tuned, later):
        assert {layer.origin for layer in own.layers} == {"tuned"}
        assert {layer.config_id for layer in own.layers} == {result.config_id for result in results}
        assert_same(own.run(inputs), run_onnxruntime(graph, inputs))
    with pytest.raises(InvalidArgumentError, match="seconds"):
        tuned.tune(seconds=-1)


@pytest.mark.parametrize("quick", ["NCHW", "NHWC"])
def test_the_layout_that_runs_faster_is_tuned_unless_time_is_short(device, monkeypatch, quick):
    net = Sketch(1, 4, 8, 8)
    network = Network.read(net.model(net("LRN", net.x, size=5)))
    usual = Loaded.on(device, network.schedules["NCHW"])

    def race(*forms):
        return Race(*(1.0 if form.program.layout == quick else 1.1 for form in forms[:2]))

    monkeypatch.setattr(layouts, "race", race)
    assert layouts.faster_layout(network, usual, device, Budget(seconds=1e-6)).layout == "NCHW"
    assert layouts.faster_layout(network, usual, device, Budget()).layout == quick


@pytest.fixture
def every_challenger_wins(monkeypatch):
    """Each variant takes half the time of the one that was loaded before it."""
    order = []

    def run(bench, swaps, wanted):
        running = {problem: swaps.get(problem) or bench._running[bench._stands[problem]] for problem in wanted}
        order.extend(own for own in running.values() if own not in order)
        return {problem: 0.5 ** order.index(own) for problem, own in running.items()}

    monkeypatch.setattr(Workbench, "run", run)


@pytest.mark.parametrize(("after", "kept"), [(0.9, True), (1.1, False)])
@pytest.mark.thorough
def test_a_winner_stays_only_if_the_whole_network_is_no_slower(device, monkeypatch, every_challenger_wins, after, kept):
    monkeypatch.setattr(session, "race", lambda *_: Race(1.0, after))
    network = Network.read(one_layer()[0])
    [before] = network.program(device.info).layers
    [tuned] = session.tune_networks([network], device, Budget(trials=3), 0, False)
    record = Database().record(before.step.problem.config_id, device.info.key)
    assert (record.config != before.choice.config) == kept
    assert (tuned.seconds_before, tuned.seconds_after, tuned.undone) == ((1.0, 0.9, 0) if kept else (1.0, 1.0, 1))


@pytest.mark.thorough
def test_layers_keep_their_records_when_a_fused_block_only_seemed_faster(device, monkeypatch, every_challenger_wins):
    monkeypatch.setattr(session, "race", lambda *_: Race(1.0, 1.1))
    net = Sketch(1, 8, 4, 4)
    model = kernwright.load_onnx(net.model(net.conv(net.conv(net.x, 8, 3, group=8), 4)), device=device, layout="NHWC")
    before = [layer.config_id for layer in model.layers]
    model.tune(trials=1)
    assert [(layer.config_id, layer.origin) for layer in model.layers] == [(own, "tuned") for own in before]


def test_a_second_run_goes_on_from_the_first(device):
    model = kernwright.load_onnx(one_layer()[0], device=device)
    [first], [second] = model.tune(trials=2), model.tune(trials=3)
    configs = [[trial.config for trial in result.trials] for result in (first, second)]
    assert len(configs[1]) == 3
    assert all(config in configs[1] for config in configs[0])


def test_the_layout_in_use_is_tuned_when_the_other_only_seemed_faster(device, monkeypatch):
    monkeypatch.setattr(layouts, "race", lambda *_: Race(1.0, 0.5))
    monkeypatch.setattr(session, "race", lambda *_: Race(1.0, 1.1))
    net = Sketch(1, 4, 8, 8)
    model = kernwright.load_onnx(net.model(net("LRN", net.x, size=5)), device=device)
    before = [layer.config_id for layer in model.layers]
    results = model.tune(trials=1)
    assert [(layer.config_id, layer.origin) for layer in model.layers] == [(own, "tuned") for own in before]
    assert [result.config_id for result in results] == before
