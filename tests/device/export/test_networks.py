"""Whole models as libraries, on every API and in the ways that applications build them. CI runs the slow ones too."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from kernwright import InvalidArgumentError, UnsupportedError
from kernwright.core.plan import Launch, Plan
from kernwright.export.package import Variant
from kernwright.export.packing import stand_in_for
from kernwright.export.safe_default import safe_device
from kernwright.runtime.choice import choose
from tests.back_ends import device_with
from tests.commands import STRICT_C, call, compile_c, device_file, make, run
from tests.device.export.reader_v1 import run_manifest
from tests.examples import GLES, GPU

networks = pytest.importorskip("tests.networks")

HERE = Path(__file__).parent
APIS = ["opencl", "vulkan", "gles"]
SYNCHRONIZATION = "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"


def floats(*shape, scale=0.2):
    return (scale * np.random.default_rng(shape).standard_normal(shape)).astype("f4")


def integers(*shape, low=0, high=256, dtype="u1"):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def convolutions():
    text = """(float[1,16,8,8] x) => (float[1,11] y) {
        a = Conv<pads=[1,1,1,1]>(x, w, b)  r = Relu(a)  s = Add(r, x)  p = GlobalAveragePool(s)  f = Flatten(p)
        y = MatMul(f, m) }"""
    model = networks.small_model(text, w=floats(16, 16, 3, 3), b=floats(16), m=floats(16, 11))
    return model, {"x": floats(1, 16, 8, 8, scale=1)}


def many_inputs():
    text = """(float[1,16,8,8] x, float[1,16,8,8] z) => (float[1,16,8,8] y) {
        a = Conv<pads=[1,1,1,1]>(x, w, b)  r = Add(a, z)  m = Max(r, x, c)  y = Sum(m, x, z, c, d) }"""
    model = networks.small_model(text, w=floats(16, 16, 3, 3), b=floats(16), c=floats(16, 8, 8), d=floats(8, 8))
    return model, {"x": floats(1, 16, 8, 8, scale=1), "z": floats(1, 16, 8, 8, scale=-0.5)}


def quantized():
    text = """(uint8[1,8,6,6] x) => (uint8[1,8,6,6] q, float[1,8,6,6] y) {
        q = QLinearConv<pads=[1,1,1,1]>(x, sx, z, w, sw, zw, sy, z)  y = DequantizeLinear(q, sy, z) }"""
    scales = {"sx": np.float32(0.02), "sw": np.linspace(0.001, 0.004, 8, dtype="f4"), "sy": np.float32(0.05)}
    zeros = {"z": np.uint8(120), "zw": np.full(8, 128, "u1")}
    return networks.small_model(text, w=integers(8, 8, 3, 3), **scales, **zeros), {"x": integers(1, 8, 6, 6)}


def transformer():
    text = """(int64[1,7] ids, bool[1,1,1,7] mask) => (float[1,7,16] y, int64[1,7] best) {
        e = Gather(table, ids)  n = LayerNormalization(e, gain)
        q0 = MatMul(n, wq)  q1 = Reshape(q0, heads)  q = Transpose<perm=[0,2,1,3]>(q1)
        n1 = Reshape(n, heads)  k = Transpose<perm=[0,2,3,1]>(n1)  v = Transpose<perm=[0,2,1,3]>(n1)
        scores = MatMul(q, k)  masked = Where(mask, scores, low)  p = Softmax(masked)  o = MatMul(p, v)
        o1 = Transpose<perm=[0,2,1,3]>(o)  o2 = Reshape(o1, flat)  y = Add(o2, e)
        best = ArgMax<axis=2, keepdims=0>(y) }"""
    weights = {"table": floats(50, 16), "gain": floats(16, scale=1), "wq": floats(16, 16), "low": np.float32(-1e4)}
    model = networks.small_model(text, heads=[1, 7, 2, 8], flat=[1, 7, 16], **weights)
    return model, {"ids": integers(1, 7, high=50, dtype="i8"), "mask": np.arange(7).reshape(1, 1, 1, 7) < 5}


def detections():
    text = """(float[1,9,4] boxes, float[1,1,9] scores) => (int64[3,n] y) {
        kept = NonMaxSuppression(boxes, scores, most, overlap, least)  y = Transpose(kept) }"""
    model = networks.small_model(text, most=[9], overlap=np.float32([0.3]), least=np.float32([0]))
    return model, {"boxes": floats(1, 9, 4), "scores": np.linspace(-1, 1, 9, dtype="f4").reshape(1, 1, 9)}


class Export:
    """A model's export in a folder of its own, with its inputs in files and the outputs that it must give."""

    def __init__(self, folder, case, options, name="net"):
        model, self.inputs = case()
        self.folder, self.expected = folder / f"{name}'s folder", networks.run_onnxruntime(model, self.inputs)
        self.messages = run(f'export {networks.saved(model, folder)} {options} --name {name} -o "{self.folder}"').stderr
        self.manifest = json.loads((self.folder / "manifest.json").read_text())
        self.weights = self.folder / f"{name}_weights.bin"
        self.input_files = [folder / f"{own}.bin" for own in self.inputs]
        self.output_files = [folder / f"{name}{position}.bin" for position in range(len(self.expected))]
        for path, values in zip(self.input_files, self.inputs.values(), strict=True):
            values.tofile(path)

    def run(self, *command, status=0):
        done = call(*command, *self.input_files, *self.output_files, status=status)
        assert "Validation" not in done.stdout, done.stdout
        if status == 0:
            self.check()
        return done

    def demo(self, *options, status=0):
        return self.run(self.folder / "demo", *options, status=status)

    def check(self):
        for path, want in zip(self.output_files, self.expected, strict=True):
            np.testing.assert_allclose(np.fromfile(path, want.dtype), want.ravel(), rtol=1e-4, atol=1e-5)
            path.unlink()


def on(api, monkeypatch):
    """The option for this API's device. The programs that a test starts get Vulkan's validation, if there is any."""
    if api == "opencl" and not list(Path("/etc/OpenCL/vendors").glob("*.icd")):
        pytest.skip("the only OpenCL driver here is the one inside Python")
    device_with(api)
    if "KERNWRIGHT_VULKAN_VALIDATE" in os.environ:
        monkeypatch.setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
        monkeypatch.setenv("VK_LAYER_ENABLES", SYNCHRONIZATION)
    return f"--device {api}"


def needs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


@pytest.mark.slow
@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("case", [convolutions, quantized, transformer])
def test_each_kind_of_model_from_a_cold_and_a_warm_cache(case, api, tmp_path, monkeypatch):
    export = Export(tmp_path, case, f"{on(api, monkeypatch)} --safe-default")
    make(export.folder)
    cold, warm = (export.demo("--cache", tmp_path / "cache", "--repeat", 2) for _ in range(2))
    kernels = cold.stdout.partition("(0 of ")[2].split()[0]
    assert f"({kernels} of {kernels} kernels" in warm.stdout and "latency: " in warm.stdout
    assert "safe default" not in warm.stderr and "safe default" in export.demo("--safe-default").stderr


@pytest.mark.slow
@pytest.mark.parametrize("api", APIS)
def test_the_least_device_of_each_api(api, tmp_path, monkeypatch):
    """It has four storage buffers or no 64-bit integers, and a watchdog that cuts the first launch into parts."""
    on(api, monkeypatch)
    monkeypatch.setattr("kernwright.codegen.watchdog.submission_limit", lambda device: 3e4)
    described = device_file(tmp_path / "least.json", replace(safe_device(api), name="Least", compute_units=1))
    for option in ("--pack", "--no-pack"):
        export = Export(tmp_path, many_inputs, f"--device {described} {option}")
        launches = export.manifest["launches"]
        assert any(own.get("flush") and own["kernel"].endswith("_part1") for own in launches)
        if api == "opencl":
            assert {own["offset_bytes"] for own in launches} == {4}
        else:
            assert any(own["kernel"].startswith("bundle") for own in launches)
        make(export.folder)
        export.demo()


def test_a_stand_in_that_would_cut_a_loop_short_does_not_pack(monkeypatch):
    device = device_with("gles")
    variant = Variant(Plan((), (Launch("pack", "", (), (1,), (1,), once=True, loop_steps=100),)), GLES)
    monkeypatch.setattr(device, "info", replace(device.info, max_loop_steps=100))
    assert stand_in_for(variant) is device
    monkeypatch.setattr(device, "info", replace(device.info, max_loop_steps=99))
    with pytest.raises(UnsupportedError, match="cut a loop short"):
        stand_in_for(variant)


def with_textures(variants):
    try:
        return choose(variants, {"texture": "both"})
    except InvalidArgumentError:
        return choose(variants)


@pytest.mark.slow
def test_an_old_reader_gets_a_plan_without_textures(tmp_path, monkeypatch):
    """The tuner may find textures faster, and here it is made to."""
    described = device_file(
        tmp_path / "gpu.json", replace(GPU, features=(*GPU.features, "texel_buffers"), max_texels=1 << 26)
    )
    monkeypatch.setattr("kernwright.graph.choices.choose", with_textures)
    export = Export(tmp_path, convolutions, f"--device {described} --no-pack")
    plans = export.manifest, export.manifest["extended"]
    assert ["texels" in json.dumps(plan["launches"]) for plan in plans] == [False, True]
    networks.assert_agree(run_manifest(export.folder, export.inputs.values()), export.expected)


def test_a_length_that_depends_on_the_data(tmp_path, monkeypatch):
    export = Export(tmp_path, detections, on("gles", monkeypatch))
    make(export.folder)
    export.demo()
    call(export.folder / "demo", *export.input_files, tmp_path / "padded.bin", tmp_path / "length.bin")
    padded, length = (own for own in export.manifest["buffers"] if own["role"] == "output")
    assert padded["length"] == {"axis": 1, "buffer": length["name"]}
    [count] = np.fromfile(tmp_path / "length.bin", length["dtype"])
    assert 1 < count < padded["shape"][1]
    assert np.array_equal(np.fromfile(tmp_path / "padded.bin", "i8").reshape(3, -1)[:, :count], export.expected[0])


def test_weights_from_a_file_are_checked(tmp_path, monkeypatch):
    export = Export(tmp_path, convolutions, on("vulkan", monkeypatch))
    make(export.folder, "EMBED_WEIGHTS=0")
    export.demo("--weights", export.weights)
    assert "built without its weights" in export.demo(status=1).stderr
    assert "No such file" in export.demo("--weights", tmp_path / "gone", status=1).stderr
    whole = export.weights.read_bytes()
    for content, message in [(whole[:-1], f"had {len(whole)}"), (whole[:-1] + bytes([whole[-1] ^ 1]), "are damaged")]:
        export.weights.write_bytes(content)
        assert message in export.demo("--weights", export.weights, status=1).stderr


@pytest.mark.slow
def test_weights_are_packed_now_or_at_the_start_and_a_version_1_reader_runs_both(tmp_path, monkeypatch):
    for option in ("--pack", "--no-pack"):
        export = Export(tmp_path, convolutions, f"{on('opencl', monkeypatch)} {option}")
        assert any(launch["once"] for launch in export.manifest["launches"]) == (option == "--no-pack")
        make(export.folder)
        export.demo()
        networks.assert_agree(run_manifest(export.folder, export.inputs.values()), export.expected)


@pytest.mark.slow
def test_strict_takes_only_a_tuned_model(tmp_path, monkeypatch):
    path, device = networks.saved(quantized()[0], tmp_path), on("gles", monkeypatch)
    assert "layers are not tuned on" in run(f"export {path} {device} --strict -o {tmp_path / 'out'}", 1).stderr
    assert not (tmp_path / "out").exists()
    run(f"tune {path} {device} --trials 1")
    run(f"export {path} {device} --strict -o {tmp_path / 'out'}")


@pytest.mark.slow
@pytest.mark.parametrize("api", APIS)
def test_an_application_with_its_own_context(api, tmp_path, monkeypatch):
    """The one for OpenCL compiles the C file by itself, as it could in release 0.1."""
    export = Export(tmp_path, convolutions, on(api, monkeypatch) + " --safe-default" * (api == "vulkan"))
    libraries = {"opencl": ["-lOpenCL"], "vulkan": ["-lvulkan"], "gles": ["-lEGL", "-lGLESv2"]}[api]
    monkeypatch.chdir(export.folder)
    compile_c("cc", "-std=c99", "-Wall", "-Werror", "-I.", HERE / f"app_{api}.c", "net.c", "-o", "app", *libraries)
    export.run(export.folder / "app")


@pytest.mark.slow
@pytest.mark.parametrize("builder", ["cmake", "make"])
def test_two_libraries_in_one_program_with_link_time_optimisation(builder, tmp_path, monkeypatch):
    needs(builder)
    first, second = (Export(tmp_path, convolutions, on("gles", monkeypatch), name) for name in ("first", "second"))
    build, flags = tmp_path / "elsewhere", f"{STRICT_C} -O1 -flto"
    if builder == "cmake":
        (tmp_path / "CMakeLists.txt").write_text(
            f"""cmake_minimum_required(VERSION 3.13)
            project(app C)
            add_subdirectory("{first.folder}" first)
            add_subdirectory("{second.folder}" second)
            add_executable(app "{HERE}/app_two.c")
            target_link_libraries(app PRIVATE kernwright::first kernwright::second pthread)"""
        )
        call("cmake", "-S", tmp_path, "-B", build, f"-DCMAKE_C_FLAGS={flags}")
        call("cmake", "--build", build)
    else:
        build.mkdir()
        for export in (first, second):
            make(export.folder, f"CFLAGS={flags}")
        paths = [f"-I{first.folder}", f"-I{second.folder}", first.folder / "libfirst.a", second.folder / "libsecond.a"]
        compile_c("cc", *flags.split(), HERE / "app_two.c", *paths, "-pthread", "-o", build / "app")
    weights = second.weights, second.weights.stat().st_size
    call(build / "app", *first.input_files, *weights, *first.output_files, *second.output_files)
    first.check()
    second.check()


@pytest.mark.slow
@pytest.mark.parametrize("api", APIS)
def test_it_cross_compiles_for_aarch64_and_starts_there(api, tmp_path):
    """The emulator has no driver, and the demo must say so."""
    needs("aarch64-linux-gnu-gcc", "qemu-aarch64", "cmake")
    if not Path("/usr/aarch64-linux-gnu/lib/libc.so.6").exists():
        pytest.skip("needs the C library of a cross-compiler")
    described = GPU if api == "opencl" else GLES.from_json({**GLES.to_json(), "api": api})
    export = Export(tmp_path, convolutions, f"--device {device_file(tmp_path / 'phone.json', described)} --no-pack")
    settings = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc"]
    call("cmake", "-S", export.folder, "-B", tmp_path / "build", *settings, f"-DCMAKE_C_FLAGS={STRICT_C} -O2")
    call("cmake", "--build", tmp_path / "build")
    done = export.run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", tmp_path / "build" / "demo", status=1)
    assert "device was found: " in done.stderr
    # Android's compiler is Clang, whose warnings are not GCC's. PoCL brings one.
    for clang in sorted(Path("/usr/bin").glob("clang-[0-9]*"))[-1:]:
        sources = export.folder / "net.c", export.folder / "demo.c"
        call(clang, "--target=aarch64-linux-gnu", "-fsyntax-only", *STRICT_C.split(), *sources)


@pytest.mark.slow
def test_the_android_example_in_a_desktop_jvm(tmp_path, monkeypatch):
    needs("javac", "cmake")
    export = Export(tmp_path, convolutions, on("vulkan", monkeypatch), "model")
    example, build = HERE.parents[2] / "examples" / "android", tmp_path / "build"
    headers = Path(shutil.which("javac")).resolve().parents[1] / "include"
    flags = f"-DCMAKE_C_FLAGS={STRICT_C} -isystem {headers} -isystem {headers / 'linux'}"
    call("cmake", "-S", example, "-B", build, f"-DMODEL_FOLDER={export.folder}", "-DMODEL_EMBED_WEIGHTS=OFF", flags)
    call("cmake", "--build", build)
    call("javac", "-d", build, example / "Model.java", HERE / "App.java")
    java = ["java", "-Xcheck:jni", f"-Djava.library.path={build}", "-cp", build]
    done = export.run(*java, "App", tmp_path / "cache", export.weights)
    assert export.manifest["device"]["name"] in done.stdout and "WARNING in native method" not in done.stdout
    assert list((tmp_path / "cache").iterdir())
