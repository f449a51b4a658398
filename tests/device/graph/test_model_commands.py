import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import kernwright
from kernwright.bench import network_suite
from kernwright.graph import checking
from kernwright.graph.inspection import layer_seconds
from kernwright.report import network, survey
from tests.commands import call, make, run
from tests.graphs import assert_same

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
architectures = pytest.importorskip("kernwright.bench.architectures")

X = np.random.default_rng(0).standard_normal((2, 3, 6, 6), "f4")
OUTPUT = "../<b>*/ y"


def tiny(net):
    x = net.node("Relu", net.norm(net.conv(net.input, 8, 3)))
    return net.classify(net.node("Concat", x, net.node("Sigmoid", x).name, channels=16, axis=1), 4)


@pytest.fixture
def folder(device, tmp_path, monkeypatch):
    """It holds x.npy, and a model with a dynamic batch and an output whose name is fit for nothing."""
    monkeypatch.chdir(tmp_path)
    net = architectures.ModelBuilder(1, 6)
    model = net.model(tiny(net))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    model.graph.node[-1].output[0] = model.graph.output[0].name = model.graph.node[-1].name = OUTPUT
    del model.graph.value_info[:]
    onnx.save(model, "2 net.onnx")
    np.save("x.npy", X)
    return tmp_path


def expected():
    return list(checking.reference(Path("2 net.onnx"), {"input": X}).values())


def test_run_writes_checks_and_profiles(folder, monkeypatch):
    monkeypatch.setattr(survey, "measure_ceilings", lambda device: (1e10, 1e11))
    found = json.loads(run("run '2 net.onnx' --input input=x.npy -o out --check --profile --json").stdout)
    [file] = (folder / "out").iterdir()
    assert_same([np.load(file)], expected())
    assert (found["outputs"][0]["name"], found["check"]["agrees"]) == (OUTPUT, True)
    assert [row["operator"] for row in found["layers"]] == ["conv2d", "elementwise", "reduce_mean", "gemm"]
    assert sum(row["share"] for row in found["layers"]) == pytest.approx(1)
    assert all(row["ceiling_share"] > 0 and row["origin"] == "default" for row in found["layers"])
    text = run("run '2 net.onnx' --batch 2 --profile --check").stdout
    assert all(word in text for word in ("of ceiling", "total", "2x4", "agrees with onnxruntime"))
    assert re.search(r"3 others .*\n *total .* 100.0%", run("run '2 net.onnx' --batch 2 --top 1").stdout)


def test_run_gives_the_latency(folder):
    assert re.search(r"Latency: [0-9.]+ .?s on .*, the median of [0-9]+ run", run("run '2 net.onnx'").stdout)
    np.savez("a=b.npz", input=X)
    found = json.loads(run("run '2 net.onnx' --input a=b.npz --json").stdout)
    assert (found["seconds"] > 0, found["outputs"][0]["shape"]) == (True, [2, 4])


def test_a_report_gives_shares_of_the_whole_network_though_nothing_is_tuned(folder, monkeypatch):
    def timed(*given):
        return [(layer, seconds) for (layer, _), seconds in zip(layer_seconds(*given), (90, 2, 2, 6), strict=True)]

    monkeypatch.setattr(network, "layer_seconds", timed)
    run("report '2 net.onnx' --batch 2")
    assert re.findall(r">([0-9.]+)%<", Path("report.html").read_text()) == ["90.0", "2.0", "2.0", "6.0"]


def test_check_names_the_first_layer_that_differs(folder, monkeypatch):
    right = checking.reference

    def doubled_after_the_first_layer(*given, **named):
        return {name: values if name == "relu2" else 2 * values for name, values in right(*given, **named).items()}

    monkeypatch.setattr(checking, "reference", doubled_after_the_first_layer)
    assert "differs from onnxruntime is 'sigmoid3'" in run("run '2 net.onnx' --input x.npy --check", 1).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run '2 net.onnx' -o out", "Missing --input for 'input'"),
        ("run '2 net.onnx' --input x=x.npy", "one of the model's inputs: 'input'"),
        ("run '2 net.onnx' --input x.npy --input input=x.npy", "only once"),
        ("run '2 net.onnx' --input objects.npy", "a .npy file of numbers"),
        ("run '2 net.onnx' --input short.npy", "a .npy file of numbers"),
        ("run '2 net.onnx' --input '2 net.onnx'", "a .npy file of numbers"),
        ("run '2 net.onnx' --input x.npy --dtype u8", "f32, f16"),
        ("run x.npy --input x.npy", "not an ONNX model"),
        ("tune '2 net.onnx' --shape input=1x3x7x7", "only dynamic dimensions"),
        ("tune '2 net.onnx' --batch 0", "batch"),
        ("export '2 net.onnx' --layout cwhn -o out", "layout"),
    ],
)
def test_bad_calls(folder, line, message):
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-4])
    assert message in run(line, 2).stderr


def test_the_export_gives_the_same_output(folder, opencl):
    run("export '2 net.onnx' --shape input=2x3x6x6 -o out")
    assert json.loads(Path("out/manifest.json").read_text())["about"]["output0"] == OUTPUT
    make("out")
    Path("out/model_2_net_weights.bin").unlink()
    X.tofile("x.bin")
    done = call(folder / "out/demo", "x.bin", "y.bin", status=None)
    if "no OpenCL device was found" in done.stderr:
        pytest.skip("the only OpenCL driver here is the one inside Python")
    [y] = kernwright.load_onnx("2 net.onnx", {"input": X.shape}).run({"input": X})
    assert_same([np.fromfile("y.bin", "f4").reshape(y.shape)], [y], 1e-6)


def test_a_usual_model_is_read_without_importing_onnx(folder):
    script = (
        "import sys, kernwright.graph.network as own; own.Network.read('2 net.onnx'); assert 'onnx' not in sys.modules"
    )
    call(sys.executable, "-c", f"{script}; import onnx; onnx.checker.check_model(onnx.load('2 net.onnx'))")


def test_tune_then_report(folder, monkeypatch):
    monkeypatch.setattr(survey, "measure_ceilings", lambda device: (1e10, 1e11))
    rows = json.loads(run("tune '2 net.onnx' --batch 2 --layout nhwc --trials 1 --json").stdout)
    assert [(row["batch"], row["status"]) for row in rows] == [(2, "tuned")] * 4
    run("report '2 net.onnx' --batch 2 --details 0")
    page = Path("report.html").read_text()
    assert "4 layers in NHWC" in page
    assert "Tuned: 4." in page
    assert "../&lt;b&gt;*/ y" in page


def test_the_benchmark_checks_and_times_a_network(folder, monkeypatch):
    monkeypatch.setitem(architectures.ARCHITECTURES, "tiny", tiny)
    monkeypatch.setattr(network_suite, "cases", lambda on_cpu: [network_suite.NetworkCase("tiny", "f32", 2, 6)])
    assert "tiny_f32_batch2 (0 of 4 layers tuned)" in run("bench networks --seconds 0 --peers onnxruntime").stdout
    monkeypatch.setattr(network_suite, "_expected", lambda *given: np.ones((2, 4)))
    assert "is off by" in run("bench networks --seconds 0 --peers none --again", 1).stderr


def test_the_quickstart_checks_tunes_and_profiles(folder, monkeypatch):
    monkeypatch.setattr(survey, "measure_ceilings", lambda device: (1e10, 1e11))
    monkeypatch.setitem(architectures.ARCHITECTURES, "tiny", lambda net: net.node("Relu", net.input))
    text = run("quickstart --network tiny --seconds 2").stdout
    assert re.search(r"--check.*agrees with onnxruntime.*kernwright tune .*of ceiling.*Latency", text, re.DOTALL)
    assert "one of mobilenet_v2" in run("quickstart --network ../other", 2).stderr
