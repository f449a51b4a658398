"""Whole commands through the agent: over a pipe, over a real sshd, and with an agent for another processor."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import kernwright
from kernwright.backends.agent.connection import Connection
from kernwright.backends.agent.wire import Command
from kernwright.backends.discovery import child_environment
from kernwright.store.database import Database
from tests.agents import APIS, Cable, built_agent, processes_of
from tests.back_ends import device_with
from tests.commands import call, run
from tests.faulty import eventually
from tests.networks import saved, small_model

SSHD = shutil.which("sshd", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
REORG = "reorg --x 1x4x8x8 --stride 2"


@pytest.fixture
def model(tmp_path):
    rng = np.random.default_rng(0)
    text = """(float[1, 8, 12, 12] x) => (y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w)
        r = Relu(c)
        y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
    }"""
    return saved(small_model(text, w=rng.standard_normal((8, 8, 3, 3), np.float32)), tmp_path)


@pytest.fixture
def ssh(tmp_path):
    """The start of a command that logs in to a server of the test's own, which listens only on loopback."""
    if not (SSHD and shutil.which("ssh")) or (os.getuid() == 0 and not os.path.isdir("/run/sshd")):  # noqa: PTH112
        pytest.skip("needs OpenSSH's client and server")
    for key in "host", "user":
        call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    server = {"ListenAddress": f"127.0.0.1:{port}", "HostKey": tmp_path / "host", "PidFile": "none", "UsePAM": "no"}
    server |= {"AuthorizedKeysFile": tmp_path / "user.pub", "AuthenticationMethods": "publickey", "StrictModes": "no"}
    client = {"IdentityFile": tmp_path / "user", "IdentitiesOnly": "yes", "IdentityAgent": "none", "Port": port}
    client |= {"UserKnownHostsFile": tmp_path / "known", "BatchMode": "yes", "KexAlgorithms": "curve25519-sha256"}
    for name, settings in {"server": server, "client": client}.items():
        (tmp_path / name).write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
    log = tmp_path / "log"
    with subprocess.Popen([SSHD, "-D", "-E", log, "-f", tmp_path / "server"]) as daemon:
        try:
            eventually(lambda: log.exists() and "listening" in log.read_text())
            yield "ssh", "-T", "-F", str(tmp_path / "client"), "127.0.0.1"
        finally:
            daemon.terminate()


def every_trial(key):
    with Database().reading() as tables:
        return [trial for trial in tables.every_trial() if trial.device == key]


def tune_pull_and_resume(cable, api, model):
    key, where = device_with(api).info.key, f"{model} {cable.option} --device {api} --layout nchw"
    command = [sys.executable, "-m", "kernwright", *shlex.split(f"tune {where} --trials 1000")]
    with subprocess.Popen(command, env=child_environment(), stderr=subprocess.PIPE, text=True) as tuning:
        try:
            eventually(lambda: tuning.poll() is not None or len(every_trial(key)) >= 2, 600)
            assert tuning.poll() is None, tuning.stderr.read()
            cable.pull()
            told = tuning.communicate(timeout=300)[1]
        finally:
            tuning.kill()
    assert (tuning.returncode, "The finished trials are kept" in told, "Traceback" in told) == (1, True, False), told
    before = every_trial(key)
    assert {trial.status for trial in before} == {"ok"}

    cable.plug()
    count = max(Counter(trial.config_id for trial in before).values()) + 1
    layers = json.loads(run(f"tune {where} --trials {count} --json").stdout)
    assert [(own["status"], own["device"]) for own in layers] == [("tuned", key)] * 2
    assert {trial.uid for trial in before} < {trial.uid for trial in every_trial(key)}
    found = json.loads(run(f"run {where} --check --json").stdout)
    assert (found["device"], found["check"]["agrees"]) == (key, True)
    assert "layers: 2 tuned" in run(f"export {where} --strict -o {model.parent / 'library'}").stderr


@pytest.mark.slow
@pytest.mark.parametrize("api", APIS)
def test_a_network_over_a_pipe(api, cable, model):
    tune_pull_and_resume(cable, api, model)


@pytest.mark.slow
def test_a_network_over_ssh(agent, ssh, model, tmp_path):
    cable = Cable(agent, tmp_path / "cable", through=ssh)
    tune_pull_and_resume(cable, "vulkan", model)


@pytest.mark.slow
def test_the_agent_builds_for_aarch64_with_no_warning_and_answers_under_qemu(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        pytest.skip("needs gcc for aarch64, and qemu-user")
    program = built_agent(tmp_path, "-O2", "CC=aarch64-linux-gnu-gcc")
    assert int.from_bytes(program.read_bytes()[18:20], "little") == 183  # ELF's number for AArch64
    with contextlib.closing(Connection(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", str(program)])) as link:
        assert link.machine.pointer_bytes == 8
        with pytest.raises(kernwright.DeviceError, match="no device is open"):
            link.ask(Command.FINISH)


@pytest.mark.slow
def test_profile_bench_and_check_and_no_stored_file_holds_the_command(cable, model, home, tmp_path):
    where = f"{cable.option} --device {device_with('gles').info.api}"
    (home / "devices.json").parent.mkdir(exist_ok=True)
    (home / "devices.json").write_text(run(f"devices {cable.option} --json").stdout)
    layers = json.loads(run(f"run {model} {where} --layout nchw --profile --json").stdout)["layers"]
    assert [own["seconds"] > 0 and own["ceiling_share"] > 0 for own in layers] == [True, True]
    [case] = json.loads(run(f"bench conv {where} --only f32_1x192x14x14_o64 --seconds 0 --json").stdout)["cases"]
    assert min(case["seconds"].values()) > 0
    report = json.loads(run(f"check reorg {where} --json").stdout)
    assert (report["kernels"] > 0, report["failures"]) == (True, [])
    run(f"tune {REORG} {where} --trials 1")
    run(f"export {REORG} {where} --strict -o {home / 'library'}")
    run(f"db export {home / 'records.json'}")
    files = [path for path in home.rglob("*") if path.is_file()]
    assert [path for path in files if os.fsencode(cable.program) in path.read_bytes()] == []


def test_devices_lists_the_agents_own(cable, unprobed, monkeypatch):
    monkeypatch.setattr("kernwright.backends.discovery._devices_of", lambda api: pytest.fail("it looked at the host"))
    listed = json.loads(run(f"devices {cable.option} --json").stdout)
    monkeypatch.setenv("KERNWRIGHT_AGENT", shlex.join(cable.command))
    assert [device.info.to_json() for device in kernwright.devices()] == listed
    assert listed
    assert "one of the devices through the agent" in run(f"generate {REORG} --device adreno", status=2).stderr
    assert not processes_of(cable.program)


def test_a_file_cannot_name_an_agent(device, tmp_path):
    command = f"touch {tmp_path / 'started'}"
    (tmp_path / "device.json").write_text(json.dumps([{**device.info.to_json(), "agent": command}]))
    (tmp_path / "layers.toml").write_text(f'[[layer]]\nop = "reorg"\nx = "1x4x8x8"\nstride = 2\nagent = "{command}"\n')
    assert "agent" in run(f"tune {tmp_path / 'layers.toml'}", status=2).stderr
    run(f"generate {REORG} --device {tmp_path / 'device.json'}")
    assert not (tmp_path / "started").exists()


def test_what_cannot_go_through_an_agent(cable, unprobed):
    assert "run on the host" in run(f"bench overhead {cable.option}", status=2).stderr
    refused = run(f"tune {REORG} {cable.option} --scheduler tcp://127.0.0.1:0", status=2)
    assert "KERNWRIGHT_AGENT" in refused.stderr
