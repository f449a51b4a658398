import math
import sys
from pathlib import Path

import numpy as np
import pytest

import kernwright
from kernwright import InvalidArgumentError, TensorSpec, custom_op
from kernwright.algorithms.variants import Variants
from kernwright.api.custom import load_custom_op
from tests.examples import CPU, GPU

KERNEL = "kernel void f(global const float *x, global float *y) {}"


def problem_of(shape=(96,), template=KERNEL, name="mine", **changes):
    arguments = {"grid": lambda x: x.shape[::-1], "reference": lambda x: x, **changes}
    return kernwright.describe(custom_op(name, template, **arguments), TensorSpec(shape))


def launch_of(problem, config=None):
    variants = Variants(problem, GPU)
    return variants.plan(variants.completed(config or {})).launches[0]


@pytest.mark.parametrize("device", [CPU, GPU])
@pytest.mark.parametrize("shape", [(4096,), (1000,), (97,), (1,), (48, 100), (6, 128, 20)])
def test_local_sizes_divide_the_grid(shape, device):
    problem = problem_of(shape, knobs={"width": [1, 2]}, grid=lambda x, width: (*x.shape[:-1], x.shape[-1] * width))
    variants = Variants(problem, device)
    configs = variants.configs()
    launches = [variants.plan(config).launches[0] for config in configs]
    assert (configs[0]["width"], launches[0].local) == (1, None)
    assert all(config in variants and "algorithm" not in config for config in configs)
    assert len({(launch.grid, launch.local) for launch in launches}) == len(configs) > 2
    for launch in filter(lambda launch: launch.local, launches):
        assert all(extent % size == 0 for extent, size in zip(launch.grid, launch.local, strict=True))
        assert math.prod(launch.local) <= device.max_local_size


def test_a_template_that_reads_the_local_size_never_gets_the_drivers_choice():
    variants = Variants(problem_of((64, 64), KERNEL + "// {{ local_size }} {{ local_size_y }} {{ local_size_z }}"), GPU)
    for config in variants.configs():
        launch = variants.plan(config).launches[0]
        assert launch.source.endswith("// {} {} 1".format(*launch.local))


def test_the_local_size_can_be_fixed_derived_or_listed():
    assert Variants(problem_of(local=32), GPU).configs() == [{}]
    derived = problem_of(knobs={"tile": [5, 8, 2048]}, local=lambda tile: tile)
    assert (Variants(derived, GPU).configs(), launch_of(derived).local) == ([{"tile": 8}], (8,))
    listed = problem_of(knobs={"local_size": [3, 5, 0]})
    assert Variants(listed, GPU).configs() == [{"local_size": 3}, {"local_size": 0}]


def test_a_constraint_and_an_empty_grid_rule_configs_out():
    knobs = {"a": np.array([1, 2, 200]), "b": range(1, 3)}
    problem = problem_of(knobs=knobs, constraint=lambda a, b: a != b, grid=lambda x, a: x.size // a, local=1)
    assert Variants(problem, GPU).configs() == [{"a": 1, "b": 2}, {"a": 2, "b": 1}]


def test_the_reference_runs_once_for_each_shape_or_never():
    calls = []
    op = custom_op("sums", KERNEL, grid=lambda out: out.size, reference=lambda x: calls.append(1) or x.sum(0) > 0)
    for spec in (TensorSpec((3, 8)), TensorSpec((3, 8), strides=(1, 3), alignment=4)):
        assert kernwright.describe(op, spec).output == TensorSpec(8, bool)
    assert calls == [1]
    with pytest.raises(InvalidArgumentError, match="give custom_op an `output`"):
        kernwright.describe(op, TensorSpec(2**40))
    assert problem_of(2**40, output=lambda x: TensorSpec(x.size // 2, "f16")).output == TensorSpec(2**39, "f16")


def test_scalars_are_part_of_the_problem_and_keep_their_type():
    op = custom_op(
        "scale", KERNEL + "{{ a }}f", scalars={"a": 1.0}, grid=lambda x: x.size, reference=lambda x, a: a * x
    )
    one, two, also_two = (kernwright.describe(op, TensorSpec(8), **given) for given in ({}, {"a": 2}, {"a": 2.0}))
    assert one != two == also_two
    assert launch_of(two).source.endswith("2.0f")
    with pytest.raises(InvalidArgumentError, match="a is 'much'"):
        kernwright.describe(op, TensorSpec(8), a="much")


def test_only_lines_of_tags_alone_vanish():
    template = "  {% for i in range(2) %}\n{% if i %}#define B 1{% endif %}\n// {{ x | ctype }} {# c #}\n{% endfor %}\n"
    source = launch_of(problem_of(template=template + KERNEL)).source
    assert source == "\n// float \n#define B 1\n// float \n" + KERNEL


@pytest.mark.parametrize(
    "source",
    [
        "// kernel void old(\n/* kernel void older( */ __kernel void\nf (",
        "kernel __attribute__((reqd_work_group_size(8, 1, 1))) void f(",
        "float helper(float a) { return a; } __attribute__((vec_type_hint(float4))) kernel void f(",
    ],
)
def test_the_kernels_name_is_found(source):
    assert launch_of(problem_of(template=source)).name == "f"
    assert launch_of(problem_of(template=source + ") {} kernel void mine(")).name == "mine"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_template_file_gives_one_kernel_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "part.jinja").write_text(KERNEL)
    (tmp_path / "own.jinja").write_text('// é\n{% include "part.jinja" %}\n', encoding, newline=ending)
    assert launch_of(problem_of(template=tmp_path / "own.jinja")).source == f"// é\n{KERNEL}"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"template": "a\nb\n{% for %}\n"}, r"template of mine, line 3: .*\n    \{% for %\}"),
        ({"template": "a\n{% if 1 %}\n{{ widht }}\n{% endif %}"}, r"line 3: .*'widht' is undefined; it can use x, out"),
        ({"template": "\n{{ x.shape[0] // 0 }}"}, "line 2: ZeroDivisionError"),
        ({"template": "\n\n{{ x | nonesuch }}"}, "line 3: No filter named"),
        ({"template": "mine.cl"}, "must be given as a pathlib.Path"),
        ({"template": KERNEL + KERNEL.replace(" f(", " g(")}, "has the kernels f, g"),
        ({"template": Path("missing.cl")}, "missing.cl cannot be read"),
        ({"template": " " * 2**21}, "length of the template"),
        ({"template": None}, "template is None"),
        ({"name": "../up"}, "name is"),
        ({"knobs": {"width": []}}, "at least one value"),
        ({"knobs": {"width": 4}}, "a list of values"),
        ({"knobs": {"width": [(1, 2)]}}, "a value of the knob width"),
        ({"knobs": {"x": [1]}}, "x is both"),
        ({"knobs": {"algorithm": [1]}}, "algorithm is reserved"),
        ({"knobs": dict.fromkeys("abc", range(10**9))}, "number of combinations"),
        ({"grid": lambda x, width: 1}, "argument of grid is 'width'"),
        ({"grid": lambda x: x.size / 2}, "divide with //"),
        ({"grid": lambda x: (1, 1, 1, 1)}, "one to three"),
        ({"grid": lambda x: x.shape[3]}, "grid raised IndexError"),
        ({"grid": (8,)}, "a function"),
        ({"local": (2, 2)}, "a size for each axis"),
        ({"local": 5}, "no legal config"),
        ({"reference": lambda: 1}, "takes no tensor"),
        ({"reference": lambda out: out}, "out is reserved"),
        ({"reference": lambda x: None}, "one array"),
        ({"reference": lambda x: x * 1j}, "complex64"),
        ({"tuning_inputs": lambda: {"x": np.ones(3)}}, "shape of the tuning input x"),
        ({"tuning_inputs": lambda: {"z": 1}}, "a dict of arrays"),
        ({"tolerance": -1}, "tolerance is -1"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(InvalidArgumentError, match=message):
        launch_of(problem_of(**changes))


DEFINITION = f"op = kernwright.custom_op('own', {KERNEL!r}, grid=lambda x: x.size, reference=lambda x: x)"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path / "my ops.py"


def test_an_operator_is_loaded_from_a_file(file, capsys):
    file.with_name("neighbour_of_ops.py").write_text("")
    lines = ["import kernwright, neighbour_of_ops", "print('hello')", DEFINITION, "assert __name__ != '__main__'"]
    file.write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    assert load_custom_op(f"{file}:op").name == load_custom_op(f"{file}:own").name == "own"
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot be read: No such file"),
        (f"import kernwright\n{DEFINITION}", "is 'other'; expected one of op"),
        ("other = 3", "the file makes none"),
        ("\n1 / 0", "line 2: ZeroDivisionError"),
        ("\n\ndef (", "SyntaxError.*line 3"),
        ("raise SystemExit(4)", "line 1: SystemExit"),
    ],
)
def test_a_file_that_gives_no_operator_says_why(file, text, message):
    if text is not None:
        file.write_text(text)
    with pytest.raises(InvalidArgumentError, match=message):
        load_custom_op(f"{file}:other")
