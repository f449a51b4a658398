"""Devices that we do not have: how they are told apart, what is believed of them, and what they may refuse."""

from dataclasses import replace

import pytest

import kernwright
from kernwright import InvalidArgumentError, TensorSpec, ops
from kernwright.algorithms.variants import Variants
from kernwright.backends.opencl import description as cl
from kernwright.backends.optional_features import usable
from kernwright.backends.questions import Answers
from kernwright.core.device_info import Feature
from kernwright.core.digest import canonical_json
from kernwright.core.errors import RefusedError, UnsupportedError
from kernwright.core.profiles import PROFILES, recognised
from kernwright.runtime import choice
from kernwright.store.database import Database
from kernwright.store.verdicts import Verdict
from tests.examples import GLES, GPU
from tests.records import add_winner, chosen, layer

ADRENO = replace(GPU, name="QUALCOMM Adreno(TM)", vendor="QUALCOMM", compute_units=2)
PROBLEMS = {
    "softmax": kernwright.describe(ops.softmax, TensorSpec((1, 1000))),
    "gemm": kernwright.describe(ops.gemm, TensorSpec((96, 256)), TensorSpec((256, 128))),
    "matvec": kernwright.describe(ops.gemm, TensorSpec((1, 512)), TensorSpec((512, 256))),
    "depthwise": kernwright.describe(ops.depthwise_conv2d, TensorSpec((1, 8, 16, 16)), TensorSpec((8, 1, 3, 3))),
}


def described(name, version, **more):
    numbers = {cl.TYPE: 4, cl.COMPUTE_UNITS: 2, cl.MAX_GROUP_SIZE: 256, cl.MAX_ITEM_SIZES: 256}
    texts = {cl.NAME: name, cl.VERSION: version, cl.DRIVER_VERSION: "2.0"}
    texts |= {getattr(cl, question): text for question, text in more.items()}
    answers = {question: number.to_bytes(8, "little") for question, number in numbers.items()}
    answers |= {question: text.encode() for question, text in texts.items()}
    return cl.describe(lambda questions: Answers(answers), lambda source: False)


def test_adrenos_of_one_name_have_their_own_keys():
    keys = [described(ADRENO.name, f"OpenCL 2.0 Adreno(TM) {model}").key for model in (506, 640)]
    assert keys == ["QUALCOMM Adreno(TM) [Adreno(TM) 506]", "QUALCOMM Adreno(TM) [Adreno(TM) 640]"]


def test_a_new_mali_release_is_a_new_driver():
    old, new = (described("Mali-G52", f"OpenCL 2.0 v1.{release}-01eac0.abc") for release in ("r26p0", "r32p1"))
    assert (old.key == new.key, old.driver == new.driver) == (True, False)


@pytest.mark.parametrize(("extensions", "has_longs"), [("", False), ("cles_khr_int64", True)])
def test_the_embedded_profile_may_lack_64_bit_integers(extensions, has_longs):
    info = described("Vivante", "OpenCL 1.2", PROFILE="EMBEDDED_PROFILE", EXTENSIONS=extensions)
    assert info.has(Feature.SIZED_INTEGERS) == has_longs
    source = "".join(chosen(layer(), replace(GPU, features=info.features)).plan.sources.values())
    assert ("long" in source) == has_longs


def test_records_without_a_model_move_to_the_device_of_the_same_sizes():
    record = add_winner(layer(), device=ADRENO, local_size=32)
    other, same = replace(ADRENO, model="506", compute_units=1), replace(ADRENO, model="640")
    assert chosen(layer(), other).origin == "borrowed"
    assert chosen(layer(), same, strict=True).config == record.config
    assert len(Database().trials(layer().config_id, same.key)) == 1
    assert Database().record(layer().config_id, ADRENO.key) is None


def test_records_without_a_release_belong_to_the_first_that_comes():
    mali = replace(GPU, name="Mali-G52", driver="ARM Platform 2.0")
    add_winner(layer(), device=mali)
    releases = [replace(mali, driver=f"{mali.driver} v1.{name}-01eac0") for name in ("r26p0", "r32p1")]
    assert [chosen(layer(), own).origin for own in (*releases, releases[0])] == ["tuned", "stale", "tuned"]


@pytest.mark.parametrize(
    ("vendor", "name", "profile"),
    [
        ("ARM", "Mali-G710 r0p0", "mali"),
        ("QUALCOMM", "QUALCOMM Adreno(TM)", "adreno"),
        ("Imagination Technologies", "PowerVR Rogue GE8320", "powervr"),
        ("Intel(R) Corporation", "Intel(R) UHD Graphics 630", "intel"),
        ("Advanced Micro Devices, Inc.", "gfx900", "amd"),
        ("Apple", "Apple M2", "apple"),
        ("NVIDIA Corporation", "NVIDIA H200", "nvidia"),
        ("Vivante Corporation", "GC7000", "unknown"),
    ],
)
def test_each_family_is_recognised(vendor, name, profile):
    assert recognised(vendor, name).name == profile


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_profile_changes_no_space(monkeypatch, name):
    def kernels(profile):
        monkeypatch.setenv("KERNWRIGHT_PROFILE", profile)
        # Which of two ways has the plain name is itself a belief.
        return {canonical_json({**own, "algorithm": ""}) for own in Variants(PROBLEMS[name], usable(GPU)).configs()}

    assert kernels("mali") == kernels("adreno") == kernels("nvidia")


def test_a_profile_changes_the_default(monkeypatch):
    problem = kernwright.describe(ops.gemm, TensorSpec((2048, 2048)), TensorSpec((2048, 2048)))
    for profile in ("nvidia", "intel", "mali"):
        monkeypatch.setenv("KERNWRIGHT_PROFILE", profile)
        default = Variants(problem, usable(GPU)).default
        sums = default["rows"] * default["columns"] * default.get("vector_width", 1)
        assert PROFILES[profile].sums / 4 < sums <= PROFILES[profile].sums
        assert ("vector_width" in default) == (profile == "mali")
    monkeypatch.setenv("KERNWRIGHT_PROFILE", "voodoo")
    with pytest.raises(InvalidArgumentError, match="KERNWRIGHT_PROFILE is 'voodoo'"):
        usable(GPU)


def test_each_refusal_steps_down_until_the_ladder_ends(monkeypatch):
    monkeypatch.setattr(choice, "_refusals", {})
    problem, configs = layer(8, 64, 64, 64), []
    with pytest.raises(RefusedError, match="refusal 0"), pytest.warns(UserWarning, match="tries another variant"):
        for count in range(100):
            configs.append((own := chosen(problem)).config)
            choice.refuse(problem, own, GPU, RefusedError(f"refusal {count}"))
    assert len({*map(canonical_json, configs)}) == len(configs) > 3
    assert configs[1]["local_size"] < configs[0]["local_size"]


def test_four_storage_buffers_are_enough():
    x, vector = TensorSpec((1, 8, 4, 4)), TensorSpec(8)
    plan = chosen(kernwright.describe(ops.batch_norm, x, *[vector] * 4), replace(GLES, max_buffers=4)).plan
    assert max(launch.source.count(" buffer ") for launch in plan.launches) == 4


def test_what_failed_its_check_is_not_chosen():
    problem = PROBLEMS["depthwise"]
    names = [config["algorithm"] for config in Variants(problem, GPU).starting_points()]
    add_winner(problem)
    Verdict((Feature.SIZED_INTEGERS,), (("depthwise_conv2d", "float32", names[0]),)).save(GPU)
    assert (chosen(problem).config["algorithm"], chosen(problem).origin) == (names[1], "default")
    assert not usable(GPU).has(Feature.SIZED_INTEGERS)
    assert chosen(problem, replace(GPU, driver="2.0")).config["algorithm"] == names[0]
    Verdict((), tuple(("depthwise_conv2d", "float32", name) for name in names)).save(GPU)
    with pytest.raises(UnsupportedError, match="failed `kernwright check`"):
        chosen(kernwright.describe(ops.depthwise_conv2d, TensorSpec((4096, 8, 16, 16)), TensorSpec((8, 1, 3, 3))))


def test_loops_stay_rolled_where_unrolled_code_would_spill():
    large = kernwright.describe(ops.gemm, TensorSpec((1024, 1024)), TensorSpec((1024, 1024)))
    amd, nvidia = (Variants(large, replace(GPU, profile=name)) for name in ("amd", "nvidia"))
    assert ("rolled" in amd.default, "rolled" in nvidia.default) == (True, False)
    unrolled = {knob: value for knob, value in amd.default.items() if knob != "rolled"}
    rolled_source, unrolled_source = (amd.plan(own).launches[0].source for own in (amd.default, unrolled))
    assert len(rolled_source) < len(unrolled_source) / 2
