"""The commands that measure a GPU are checked here, where there is none to run them on."""

import runpy
from pathlib import Path

import pytest

from kernwright.bench import network_suite
from kernwright.bench.suites import SUITES
from kernwright.cli.bench import bench

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "measure_gpu.py"))


@pytest.mark.parametrize("part", TOOL["COMMANDS"])
def test_each_command_exists_and_selects_a_gpu_s_cases(part):
    for line in TOOL["COMMANDS"][part]:
        program, *words = TOOL["arguments_of"](line, dict.fromkeys(TOOL["APIS"], "a folder"))
        if program != "-m":
            assert Path(program).is_file()
            continue
        given = bench.make_context("bench", words[2:]).params
        cases = {**SUITES, network_suite.NAME: network_suite.cases}[given["suite"]](False)
        assert any(all(text in case.config_id for text in given["only"]) for case in cases), line
