"""Exports of a plan written by hand, linked with a driver that only watches."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from kernwright import InvalidArgumentError, KernwrightError, TensorSpec
from kernwright.core.plan import Argument, Buffer, Launch, Plan
from kernwright.export.folder import write_export
from kernwright.export.package import Package, identifiers
from tests.commands import call, compile_c, device_file, make, run
from tests.examples import GLES, GPU

HERE = Path(__file__).parent
AWKWARD = 'a "??/" ???= \\n \N{MICRO SIGN}7\t*/ /* %s {{ x }}\r\n' + "\N{SNOWMAN}?" * 3000 + "\\"


def arguments(*names):
    return tuple(Argument(kind, name) for name in names for kind in ("buffer", "offset"))


PLAN = Plan(
    (
        Buffer("x", "input", TensorSpec(8)),
        Buffer("new:0", "input", TensorSpec(8, strides=[-1])),
        Buffer("y", "output", TensorSpec(8)),
        Buffer("steps", "table", TensorSpec(2, "s32"), (-(2**31), 2**31 - 1)),
        Buffer("packed", "prepared", TensorSpec(8)),
        Buffer("sums", "scratch", TensorSpec((2, 4), "f16")),
    ),
    (
        Launch("pack", AWKWARD, arguments("new:0", "packed"), (8,), None, once=True),
        Launch("step", "first\n", arguments("x", "packed", "steps", "sums"), (4, 2), (2, 1)),
        Launch("step", "second\n", (Argument("pointer", "sums"), Argument("pointer", "y")), (8,), (4,)),
    ),
)
SAMPLE = Package("sample", PLAN, replace(GPU, features=()), {"origin": "tuned"}, in_place=("x",))


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "fake_opencl.o"
    compile_c("cc", "-c", "-o", path, HERE / "fake_opencl.c")
    return path


def build(package, folder, driver):
    write_export(package, folder)
    make(folder, f"OPENCL_LIBS={driver}")
    (folder / "in.bin").write_bytes(bytes(32))
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory, driver):
    folder = build(SAMPLE, tmp_path_factory.mktemp("sample"), driver)
    flags = ["-std=c++11", "-Wall", "-Wextra", "-Werror", "-pedantic", "-I", folder, "-o", folder / "caller"]
    compile_c("c++", *flags, HERE / "caller.cpp", folder / "libsample.a", driver)
    return folder


def demo(folder, *files, status=0, **environment):
    files = files or ("in.bin", "in.bin", "out.bin")
    return call(folder / "demo", *files, status=status, cwd=folder, env={**os.environ, **environment})


def story(done):
    return ", ".join(line[2:] for line in done.stdout.splitlines() if line.startswith("> "))


def test_version_1_of_the_manifest(tmp_path):
    write_export(SAMPLE, tmp_path)
    manifest, kept = (json.loads(path.read_text()) for path in (tmp_path / "manifest.json", HERE / "manifest_v1.json"))
    assert manifest.pop("device").items() >= kept.pop("device").items()
    assert manifest == kept
    sources = [(tmp_path / launch["file"]).read_bytes().decode() for launch in manifest["launches"]]
    assert sources == [launch.source for launch in PLAN.launches]


def test_the_embedded_kernels_are_the_plans_byte_for_byte(built):
    shown = demo(built, SHOW_SOURCE="1").stderr
    assert shown.endswith(AWKWARD.replace("\r", "") + "first\nsecond\n")
    assert max(map(len, (built / "sample.c").read_text(encoding="ascii").splitlines())) < 4095


def test_constants_are_packed_once_and_bad_buffers_launch_nothing(built):
    done = call(built / "caller")
    assert story(done) == (
        "foreign -34, create 0, pack, step, step, first 0, step, step, again 0, step, step, in-place 0, "
        "pack, step, step, repacked 0, small -61, null -38, overlap -8, uncreated -30, destroy 0"
    )
    assert done.stdout.endswith("held 0\n")


def test_an_out_of_order_queue_is_kept_in_order(built):
    assert "first 0, barrier, step, barrier, step, barrier, again 0" in story(call(built / "caller", "out of order"))


def test_whichever_call_fails_it_is_reported_and_nothing_leaks(built):
    calls = [line for line in demo(built).stdout.splitlines() if line.startswith("cl")]
    assert len(calls) > 40
    for number, name in enumerate(calls, 1):
        done = demo(built, FAIL_AT=str(number))
        assert f"{name} FAILED" in done.stdout and done.stdout.endswith("held 0\n")
        assert "failed with OpenCL error -5" in done.stderr and "running on Small GPU" in done.stderr, name
        assert ("the compiler's words" in done.stderr) == (name == "clBuildProgram")


def test_a_kernel_that_needs_too_much_local_memory_is_never_launched(built):
    done = demo(built, status=1, LOCAL_BYTES="2048")
    assert "no device could run" in done.stderr and not story(done)


def test_the_demo_prefers_the_intended_device_and_then_the_largest_gpu(built, driver, tmp_path):
    assert demo(built).stderr == "demo: running on Large GPU\ndemo: the kernels were made for Described GPU\n"
    for_cpu = build(replace(SAMPLE, device=replace(GPU, name="Some CPU")), tmp_path, driver)
    assert demo(for_cpu).stderr == "demo: running on  Some CPU\n"


def test_a_devices_name_stays_text(driver, tmp_path):
    name = AWKWARD[:30] + "\n#error"
    folder = build(replace(SAMPLE, device=replace(GPU, name=name), about={name: name}), tmp_path, driver)
    assert demo(folder).stderr.endswith(f"made for {name}\n")


def test_the_demo_checks_its_files(built):
    (built / "short.bin").write_bytes(bytes(31))
    (built / "long.bin").write_bytes(bytes(33))
    assert "short.bin has 31 bytes; expected 32" in demo(built, "in.bin", "short.bin", "no.bin", status=1).stderr
    assert "long.bin has more than 32 bytes" in demo(built, "long.bin", "in.bin", "no.bin", status=1).stderr
    assert "gone.bin: No such file" in demo(built, "gone.bin", "in.bin", "no.bin", status=1).stderr
    assert "gone/out.bin: No such file" in demo(built, "in.bin", "in.bin", "gone/out.bin", status=1).stderr
    assert "out y: float32 8, 32 bytes" in demo(built, "in.bin", "no.bin", status=2).stderr
    assert not (built / "no.bin").exists()


def test_opengl_es_gets_shaders_whose_slots_match_the_manifest(tmp_path):
    device = device_file(tmp_path / "es.json", GLES)
    run(f"export gemm --a 9x9 --b 9x9 --config algorithm=packed --device {device} -o {tmp_path / 'out'}")
    assert {path.suffix for path in (tmp_path / "out").iterdir()} == {".comp", ".json"}
    launches = json.loads((tmp_path / "out/manifest.json").read_text())["launches"]
    assert len(launches) > 1
    for launch in launches:
        source = (tmp_path / "out" / launch["file"]).read_text()
        assert [count * size for count, size in zip(launch["groups"], launch["local"], strict=True)] == launch["grid"]
        for memory, offset in zip(launch["arguments"][::2], launch["arguments"][1::2], strict=True):
            declaration = next(line for line in source.splitlines() if f"binding = {memory['binding']})" in line)
            assert f"buffer {memory['buffer']}" in declaration
            assert f"location = {offset['location']}) uniform int {offset['buffer']}_offset" in source


@pytest.mark.parametrize("name", ["", "1st", "a-b", "../x", "_x", "x\n", "\N{MICRO SIGN}", "Demo", "cl", "x" * 49])
def test_bad_names(name):
    with pytest.raises(InvalidArgumentError, match=r"^name is"):
        replace(SAMPLE, name=name)


def test_identifiers_stay_distinct():
    assert identifiers(["a.b", "a_b", "A_B", "a_b_2", "../c"]) == ["a_b", "a_b_2", "A_B_3", "a_b_2_2", "___c"]


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["Makefile", "manifest.json", "sample.c", "step.cl", "demo", "libsample.a"])
def test_a_file_of_another_origin_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text('{"files": ["Makefile"]}')
    before = listing(tmp_path)
    with pytest.raises(KernwrightError, match=f"holds {name}, which no export wrote"):
        write_export(SAMPLE, tmp_path)
    assert listing(tmp_path) == before


def test_a_second_export_replaces_the_first_and_nothing_else(tmp_path):
    folder = tmp_path / "out"
    write_export(SAMPLE, folder)
    for path in (tmp_path / "outside", folder / "notes.cl", folder / "demo"):
        path.write_text("mine")
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"Makefile"', '"Makefile", "../outside", 4, []'))
    written = write_export(replace(SAMPLE, name="next", plan=replace(PLAN, launches=PLAN.launches[2:])), folder)
    assert set(listing(folder)) == {"notes.cl", "demo", *(path.name for path in written)}
    assert (folder / "step.cl").read_text() == "second\n" and (tmp_path / "outside").exists()
