"""Exports of a plan written by hand, linked with a driver that only watches."""

import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from kernwright import InvalidArgumentError, KernwrightError, TensorSpec
from kernwright.cli import main
from kernwright.core.plan import Argument, Buffer, Launch, Plan
from kernwright.export.folder import write_export
from kernwright.export.package import Package, Variant, identifiers
from kernwright.export.safe_default import safe_device
from kernwright.native import amalgamation
from tests.commands import call, compile_c, device_file, make, run
from tests.examples import GLES, GPU

HERE = Path(__file__).parent
FILES = ("in.bin", "in.bin", "out.bin")
AWKWARD = '4 a "??/" ???= \\n \N{MICRO SIGN}7\t*/ /* %s {{ x }}\r\n' + "\N{SNOWMAN}?" * 3000 + "\\"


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
        Launch("step", "8 first\n", arguments("x", "packed", "steps", "sums"), (4, 2), (2, 1)),
        Launch("step", "2 second\n", (Argument("pointer", "sums"), Argument("pointer", "y")), (8,), (4,)),
    ),
)
VARIANT = Variant(PLAN, replace(GPU, features=()), {"origin": "tuned"})
SAMPLE = Package("sample", (VARIANT,), in_place=("x",))


def sample(**changes):
    return replace(SAMPLE, variants=(replace(VARIANT, **changes),))


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """Programs that this module starts find it in place of the system's OpenCL."""
    path = tmp_path_factory.mktemp("driver") / "libOpenCL.so.1"
    compile_c("cc", "-shared", "-fPIC", "-o", path, HERE / "fake_opencl.c")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", str(path.parent), prepend=os.pathsep)
        yield path


def build(package, folder):
    write_export(package, folder)
    make(folder)
    (folder / "in.bin").write_bytes(bytes(32))
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory, driver):
    folder = build(SAMPLE, tmp_path_factory.mktemp("sample"))
    flags = ["-std=c++11", "-Wall", "-Wextra", "-Werror", "-pedantic", "-I", folder, "-o", folder / "caller"]
    compile_c("c++", *flags, HERE / "caller.cpp", folder / "libsample.a", driver)
    return folder


def demo(folder, *words, status=0, **environment):
    return call(folder / "demo", *(words or FILES), status=status, cwd=folder, env={**os.environ, **environment})


def story(done):
    return ", ".join(line[2:] for line in done.stdout.splitlines() if line.startswith("> "))


def test_version_1_of_the_manifest(tmp_path):
    write_export(SAMPLE, tmp_path)
    manifest, kept = (json.loads(path.read_text()) for path in (tmp_path / "manifest.json", HERE / "manifest_v1.json"))
    assert manifest.pop("device").items() >= kept.pop("device").items()
    assert set(manifest.pop("files")) >= set(kept.pop("files"))
    assert manifest == kept
    sources = [(tmp_path / launch["file"]).read_bytes().decode() for launch in manifest["launches"]]
    assert sources == [launch.source for launch in PLAN.launches]


def test_the_embedded_kernels_are_the_plans_byte_for_byte(built):
    shown = demo(built, SHOW_SOURCE="1").stderr
    assert shown.startswith(AWKWARD.replace("\r", "") + "8 first\n2 second\n")
    assert max(map(len, (built / "sample.c").read_text(encoding="ascii").splitlines())) < 4095


def test_constants_are_packed_once_and_bad_buffers_launch_nothing(built):
    done = call(built / "caller")
    assert story(done) == (
        "foreign -34, create 0, pack, step, step, first 0, step, step, again 0, step, step, in-place 0, "
        "pack, step, step, repacked 0, small -61, null -38, overlap -8, uncreated -30, destroy 0"
    )
    assert done.stdout.endswith("held 0\n")


def test_an_opencl_that_the_program_is_linked_with_comes_first(tmp_path):
    """Neither has a name that the library would look for."""
    write_export(SAMPLE, tmp_path)
    (tmp_path / "in.bin").write_bytes(bytes(32))
    for file, kind in (("driver.o", "-c"), ("libdriver.so", "-shared")):
        compile_c("cc", kind, "-fPIC", "-o", tmp_path / file, HERE / "fake_opencl.c")
        (tmp_path / "demo").unlink(missing_ok=True)
        make(tmp_path, "LDFLAGS=-Wl,--as-needed", f"OPENCL_LIBS={tmp_path / file}")
        assert story(demo(tmp_path, LD_LIBRARY_PATH="")) == "pack, step, step"


def test_an_out_of_order_queue_is_kept_in_order(built):
    assert "first 0, barrier, step, barrier, step, barrier, again 0" in story(call(built / "caller", "out of order"))


def test_whichever_call_fails_it_is_reported_and_nothing_leaks(built):
    calls = [line for line in demo(built).stdout.splitlines() if line.startswith("cl")]
    assert len(calls) > 40
    running = calls.index("clEnqueueWriteBuffer", calls.index("clEnqueueWriteBuffer") + 1)
    for number, name in enumerate(calls):
        done = demo(built, status=None, FAIL_AT=str(number + 1))
        assert f"{name} FAILED" in done.stdout and done.stdout.endswith("held 0\n")
        assert re.search("error -5|failed with -5|the compiler's words", done.stderr), name
        assert ("the compiler's words" in done.stderr) == (name == "clBuildProgram")
        # A device that fails at the start gives way to the next.
        assert ("running on Large GPU" in done.stderr) == (number < running) == (done.returncode == 0), name


def test_a_kernel_that_needs_too_much_local_memory_is_never_launched(built):
    done = demo(built, status=1, LOCAL_BYTES="2048")
    assert "no device could run" in done.stderr and not story(done)


def test_gpus_come_first_unless_a_name_is_given(built):
    assert demo(built).stderr == "demo: running on Small GPU\ndemo: the kernels were made for Described GPU\n"
    assert "running on Some CPU" in demo(built, "--device", "CPU", *FILES).stderr
    assert "no OpenCL device was found whose name has NPU" in demo(built, "--device", "NPU", *FILES, status=1).stderr


def test_a_devices_name_stays_text(driver, tmp_path):
    name = AWKWARD[:30] + "\n#error"
    folder = build(sample(device=replace(GPU, name=name), about={name: name}), tmp_path)
    assert demo(folder).stderr.endswith(f"made for {name}\n")


def from_cache(folder, cache, **environment):
    done = demo(folder, "--cache", cache, *FILES, **environment)
    return int(re.search(r"start-up: [\d.]+ ms \((\d+) of", done.stdout)[1])


def test_the_cache_is_for_one_device_and_driver(built, tmp_path):
    cache = tmp_path / "not" / "yet there"
    assert [from_cache(built, cache) for _ in range(2)] == [0, 3]
    assert "clCreateProgramWithSource" not in demo(built, "--cache", cache, *FILES).stdout
    assert from_cache(built, cache, REFUSE_BINARIES="1") == 0
    assert [from_cache(built, cache, DRIVER="2") for _ in range(2)] == [0, 3]
    assert from_cache(built, cache, DRIVER="2", VERSION="OpenCL 3.0") == 0
    assert len(list(cache.iterdir())) == 1
    assert "(0 of 3" in demo(built, "--cache", cache, "--device", "Large", *FILES).stdout
    assert len(list(cache.iterdir())) == 2


def test_a_damaged_cache_is_mended(built, tmp_path):
    from_cache(built, tmp_path)
    [path] = tmp_path.iterdir()
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 0xC0]) + whole[at + 1 :] for at in range(0, len(whole), 3)]
    for damaged in [*flipped, *(whole[:at] for at in range(0, len(whole), 7)), bytes(len(whole))]:
        path.write_bytes(damaged)
        assert from_cache(built, tmp_path) < 3
        assert path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_costs_only_time(built, tmp_path):
    assert from_cache(built, built / "in.bin" / "cache") == from_cache(built, "x" * 5000) == 0
    from_cache(built, tmp_path)
    [path] = tmp_path.iterdir()
    path.unlink()
    path.mkdir()
    assert from_cache(built, tmp_path) == 0 and list(tmp_path.iterdir()) == [path]


def one_kernel(name, device, local=32):
    launch = Launch(name, f"2 {name}\n", (Argument("buffer", "x"), Argument("buffer", "y")), (64,), (local,))
    return Variant(Plan(PLAN.buffers[:3], (launch,)), device)


@pytest.fixture(scope="module")
def several(tmp_path_factory, driver):
    variants = (
        one_kernel("any_large", replace(GPU, name="Large GPU")),
        one_kernel("large_642", replace(GPU, name="Large GPU", model="Model 642")),
        one_kernel("only_a_prefix", replace(GPU, name="Small")),
        one_kernel("safe", safe_device("opencl"), local=8),
    )
    return build(Package("several", variants), tmp_path_factory.mktemp("several"))


@pytest.mark.parametrize(
    ("options", "environment", "kernel"),
    [
        ((), {}, "any_large"),
        ((), {"VERSION": "OpenCL 2.0 Model 642"}, "large_642"),
        ((), {"VERSION": "OpenCL 2.0 Model 642L"}, "any_large"),
        (("--device", "Small"), {}, "safe"),
        (("--safe-default",), {}, "safe"),
        ((), {"DOES_NOT_BUILD": "any_large"}, "safe"),
        ((), {"DOES_NOT_LAUNCH": "any_large"}, "safe"),
        ((), {"KERNEL_LIMIT": "16"}, "safe"),
    ],
)
def test_which_variant_runs(several, options, environment, kernel):
    done = demo(several, *options, *FILES, **environment)
    assert set(story(done).split(", ")) == {kernel} and done.stdout.endswith("held 0\n")
    assert ("the safe default" in done.stderr) == (kernel == "safe")


def test_a_refused_variant_is_not_built_again_until_the_driver_changes(several, tmp_path):
    first, second = (demo(several, "--cache", tmp_path, *FILES, KERNEL_LIMIT="16") for _ in range(2))
    assert all(
        "any_large has groups of 32 work-items, and the driver allows it 16" in own.stderr for own in (first, second)
    )
    assert story(second) == "safe" and "clCreateProgramWithSource" not in second.stdout
    assert "safe" not in story(demo(several, "--cache", tmp_path, *FILES, DRIVER="2"))


def test_the_manifest_lists_the_other_variants(several):
    manifest = json.loads((several / "manifest.json").read_text())
    kernels = [own["launches"][0]["file"] for own in (manifest, *manifest["variants"])]
    assert kernels == ["any_large.cl", "large_642.cl", "only_a_prefix.cl", "safe.cl"]


@pytest.mark.parametrize("api", ["opencl", "vulkan", "gles"])
def test_no_name_that_is_allowed_clashes_with_the_runtime(api):
    code = amalgamation("runtime.c", f"{api}.c", "library/instance.c")
    endings = (
        "open|infer|replay|message|describe|destroy|create|create_with|run|status|options|report|instance|vk_[a-z]+"
    )
    endings += "|OK|NO_DRIVER|NO_DEVICE|INVALID|OUT_OF_MEMORY|BUILD_FAILED|OVER_LIMIT|DEVICE_LOST|DRIVER_FAILED"
    declared = re.findall(rf"\b(\w+)_(?:{endings})\b", code)
    assert declared
    for name in set(declared):
        with pytest.raises(InvalidArgumentError):
            Package(name, (replace(VARIANT, device=replace(GPU, api=api)),))


def test_the_demo_checks_its_files(built):
    (built / "short.bin").write_bytes(bytes(31))
    (built / "long.bin").write_bytes(bytes(33))
    assert "short.bin has 31 bytes; expected 32" in demo(built, "in.bin", "short.bin", "no.bin", status=1).stderr
    assert "long.bin has more than 32 bytes" in demo(built, "long.bin", "in.bin", "no.bin", status=1).stderr
    assert "gone.bin: No such file" in demo(built, "gone.bin", "in.bin", "no.bin", status=1).stderr
    assert "gone/out.bin: No such file" in demo(built, "in.bin", "in.bin", "gone/out.bin", status=1).stderr
    assert "out y: float32 8, 32 bytes" in demo(built, "in.bin", "no.bin", status=2).stderr
    assert "--repeat is 2x" in demo(built, "--repeat", "2x", *FILES, status=2).stderr
    assert "no option --fast" in demo(built, "--fast", *FILES, status=2).stderr
    assert not (built / "no.bin").exists()
    assert story(demo(built, *FILES, "--repeat", "2")) == "pack, " + ", ".join(["step"] * 10)


def test_opengl_es_gets_shaders_whose_slots_match_the_manifest(tmp_path):
    device = device_file(tmp_path / "es.json", GLES)
    run(f"export gemm --a 9x9 --b 9x9 --config algorithm=packed --device {device} -o {tmp_path / 'out'}")
    assert {path.suffix for path in (tmp_path / "out").iterdir()} == {".comp", ".json", ".c", ".h", ".txt", ""}
    launches = json.loads((tmp_path / "out/manifest.json").read_text())["launches"]
    assert len(launches) > 1
    for launch in launches:
        source = (tmp_path / "out" / launch["file"]).read_text()
        assert [count * size for count, size in zip(launch["groups"], launch["local"], strict=True)] == launch["grid"]
        for memory, offset in zip(launch["arguments"][::2], launch["arguments"][1::2], strict=True):
            declaration = next(line for line in source.splitlines() if f"binding = {memory['binding']})" in line)
            assert f"buffer {memory['buffer']}" in declaration
            assert f"location = {offset['location']}) uniform int {offset['buffer']}_offset" in source


@pytest.mark.parametrize(
    "name", ["", "1st", "a-b", "../x", "_x", "x\n", "\N{MICRO SIGN}", "Demo", "cl", "kw", "x" * 49]
)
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
    written = write_export(replace(sample(plan=replace(PLAN, launches=PLAN.launches[2:])), name="next"), folder)
    assert set(listing(folder)) == {"notes.cl", "demo", *(path.name for path in written)}
    assert (folder / "step.cl").read_text() == "2 second\n" and (tmp_path / "outside").exists()


def test_an_export_that_is_cut_short_leaves_the_old_one(tmp_path):
    line = f"export reorg --x 1x4x4x4 --device {device_file(tmp_path / 'gpu.json', GPU)} -o {tmp_path / 'out'} --stride"
    run(f"{line} 2")
    before = listing(tmp_path / "out")
    done = call("sh", "-c", f'ulimit -f 64; exec "$0" -m kernwright {line} 1', sys.executable, status=None)
    assert done.returncode and "File too large" in done.stderr and "Traceback" not in done.stderr
    assert listing(tmp_path / "out") == before
    run(f"{line} 1")
    assert listing(tmp_path / "out") != before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--strict", "has no tuned record on Described GPU"),
        ("--strict --config local_size=8", "cannot be given with --config"),
        ("--device both.json:1", "devices of one API"),
        ("--device both.json", "each device only once"),
    ],
)
def test_bad_options(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    device_file(tmp_path / "both.json", GPU, GLES)
    result = CliRunner().invoke(main, f"export softmax --x 4x4 --device both.json {options} -o out")
    assert result.exit_code and message in result.stderr and not (tmp_path / "out").exists()
