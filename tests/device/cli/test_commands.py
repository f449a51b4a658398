import json
import signal
import subprocess
import sys
import time

import pytest

import kernwright
from kernwright.backends import discovery
from kernwright.backends.discovery import child_environment
from tests.commands import run

REORG = "reorg --x 1x4x8x8 --stride 2"


def test_tune_then_generate_here_and_from_the_device_file(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [row] = json.loads(run(f"tune {REORG} --trials 2 --json").stdout)
    kernel = kernwright.prepare(
        kernwright.describe("reorg", kernwright.TensorSpec((1, 4, 8, 8)), stride=2), strict=True
    )
    assert (row["config"], row["trials"], row["device"]) == (kernel.config, 2, device.info.key)

    listed = run("devices --json").stdout
    position = [entry["name"] for entry in json.loads(listed)].index(device.name)
    (tmp_path / "here.json").write_text(listed)
    (tmp_path / str(position)).write_text("A file that happens to be named like a device.")
    for option in ("", f"--device {position}", f"--device here.json:{position}"):
        result = run(f"generate {REORG} {option}")
        assert ", tuned: " in result.stderr and result.stdout == kernel.sources["reorg"]
    assert device.name in run("devices").stdout
    assert "device is 'no such thing'" in run(f"generate {REORG} --device 'no such thing'", status=2).stderr


def test_a_layer_too_large_for_the_device_stops_no_other(device, tmp_path):
    layers = (f'[[layer]]\nop = "reorg"\nx = "1x{channels}x8x8"\nstride = 2\n' for channels in (2**40, 1))
    (tmp_path / "w.toml").write_text("".join(layers))
    result = run(f"tune {tmp_path / 'w.toml'} --trials 1 --json", status=1)
    assert [row["status"] for row in json.loads(result.stdout)] == ["failed", "tuned"]
    assert "too large" in result.stderr


def test_ctrl_c_ends_a_workload_and_shows_the_finished_layers(device, tmp_path):
    layers = (f'[[layer]]\nop = "reorg"\nx = "1x{channels}x8x8"\nstride = 2\n' for channels in range(30, 0, -1))
    (tmp_path / "w.toml").write_text("".join(layers))
    command = [sys.executable, "-m", "kernwright", "tune", str(tmp_path / "w.toml"), "--trials", "1", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A test run in the background inherits SIGINT as ignored.
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, env=child_environment(), preexec_fn=restore, **pipes) as process:
        try:
            assert process.stderr.readline().startswith("[1/30]")
            time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            results, messages = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 1 and "Traceback" not in messages
    assert 1 <= len(json.loads(results)) < 30


def test_devices_says_which_were_passed_over_and_why(device, monkeypatch):
    others = [own for own in kernwright.devices() if own is not device]
    if not others:
        pytest.skip("there is only one device")
    monkeypatch.setitem(discovery._faults, others[0].address, "a test kernel failed on it: INVALID_CONTEXT")
    result = run("devices --json")
    assert f"Passed over: {others[0].name} is listed, but a test kernel failed on it: INVALID_CONTEXT" in result.stderr
    assert len(json.loads(result.stdout)) == len(others)
