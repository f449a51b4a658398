"""Hand-made trials and records for described devices, and the command line that shows them."""

import itertools
import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

import kernwright
from kernwright import TensorSpec, ops
from kernwright.algorithms.variants import Variants
from kernwright.backends import discovery
from kernwright.cli import main
from kernwright.core.records import Record, Trial
from kernwright.runtime.choice import choose
from kernwright.store.database import Database
from kernwright.tuner.history import generator_of
from tests.examples import GPU

_clock = itertools.count(1_700_000_000)


@pytest.fixture(autouse=True)
def attached(monkeypatch):
    """The list of attached devices, which is empty unless a test adds to it."""
    listed = []
    monkeypatch.setattr(discovery, "devices", lambda: listed)
    return listed


def layer(*shape, **params):
    return kernwright.describe(ops.lrn, TensorSpec(shape or (1, 16, 16, 16)), **params)


def custom_layer(source="y[get_global_id(0)] = x[get_global_id(0)]; // {{ word }}", words=("a", "b")):
    template = f"kernel void same(global const float *x, global float *y) {{\n{source}\n}}"
    op = kernwright.custom_op("same", template, {"word": words}, grid=lambda x: x.size, reference=lambda x: x)
    return kernwright.describe(op, TensorSpec(1024))


def config_of(problem, device=GPU, **knobs):
    return Variants(problem, device).completed(knobs)


def add_trial(problem, seconds=1e-5, device=GPU, status="ok", reason="", **knobs):
    variants = Variants(problem, device)
    config = variants.completed(knobs)
    measured = (status, seconds, (seconds,), "") if status == "ok" else (status, None, (), reason)
    trial = Trial(problem.config_id, device.key, device.driver, config, variants.plan(config).hash, *measured)
    trial = replace(trial, generator=generator_of(variants), created=float(next(_clock)))
    Database().add(problem, device, trial)
    return trial


def add_winner(problem, seconds=1e-5, device=GPU, edits=None, **knobs):
    """A trial, and the record that it won. `edits` changes fields of the record."""
    trial = add_trial(problem, seconds, device, **knobs)
    count = len(Database().trials(problem.config_id, device.key))
    named = (problem.config_id, device.key, device.driver, trial.config, trial.plan_hash)
    record = replace(Record(*named, seconds, 4e-5, count, float(next(_clock))), **(edits or {}))
    Database().add(problem, device, record)
    return record


def chosen(problem, device=GPU, strict=False):
    return choose(Variants(problem, device), strict=strict)


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)
