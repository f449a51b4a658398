"""A kernel that doubles its input, with a knob that makes it go wrong in any of the ways that kernels do."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import kernwright
from kernwright.backends.discovery import child_environment
from kernwright.store.database import Database

TEMPLATE = """\
kernel void twice(global float *x, global float *y) {
    long i = get_global_id(0), n = {{ x.size }};
    {% if fault == "idle" %}
    return;
    {% elif fault == "tail" %}
    if (i == n - 1) return;
    {% elif fault == "syntax" %}
    this is not C;
    {% elif fault == "hang" %}
    while (((volatile global float *)x)[0] < 5);
    {% elif fault == "crash" %}
    __builtin_trap();
    {% elif fault == "slow" %}
    for (int step = 0; step < 300; step++) ((volatile global float *)y)[i] = step;
    {% endif %}
    y[i] = {{ 3 if fault == "wrong" else 2 }} * x[i]; // {{ fault }}
    {% if fault == "input" %}
    x[i] = 0;
    {% elif fault == "both_past" %}
    if (i == 0) y[n] = 2 * x[n];
    {% elif fault.startswith("at ") %}
    if (i == 0) y[{{ fault[3:] }}] = 1;
    {% endif %}
}
"""


def twice(*faults, **changes):
    """Any fault that the template does not know is a right kernel with a source of its own."""
    arguments = {"template": TEMPLATE, "grid": lambda x: x.size, "reference": lambda x: 2 * x, "local": 0, **changes}
    return kernwright.custom_op("twice", knobs={"fault": faults}, **arguments)


def problem_of(*faults, size=1024, **changes):
    return kernwright.describe(twice(*faults, **changes), kernwright.TensorSpec(size, np.float32))


def statuses(trials):
    return {trial.config["fault"]: trial.status for trial in trials}


def stored_trials(problem, device):
    return Database().trials(problem.config_id, device.info.key)


def start_script(folder, text):
    """It has no __main__ guard, and a process group of its own, as a terminal gives."""
    script = folder / "script.py"
    script.write_text(f"import kernwright.tuner.measure.runner\nfrom tests.faulty import *\n{text}\n")
    return subprocess.Popen(
        [sys.executable, script], env=child_environment(), stderr=subprocess.PIPE, start_new_session=True
    )


def workers_in(home):
    """The ids of the tuner's worker processes that use this home."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            is_worker = b"kernwright.tuner.measure.worker" in (folder / "cmdline").read_bytes()
            if is_worker and os.fsencode(home) in (folder / "environ").read_bytes():
                found.append(int(folder.name))
        except OSError:
            continue
    return found


def eventually(condition, seconds=120):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "it did not happen in time"
        time.sleep(0.05)
