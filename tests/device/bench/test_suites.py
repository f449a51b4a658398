import json

import numpy as np
import pytest

from kernwright import TensorSpec, describe
from kernwright.bench import peers, running, suites
from kernwright.bench.timing import Contender
from tests.records import run


@pytest.fixture
def tiny(monkeypatch):
    problems = [describe("reorg", TensorSpec((1, 4, 8, size)), stride=2) for size in (8, 6)]
    monkeypatch.setitem(suites.SUITES, "memory", lambda small: iter(problems))
    return problems


def test_the_suites_have_their_cases():
    counts = {name: len(set(suite(False))) for name, suite in suites.SUITES.items()}
    listed = {name: len(list(suite(False))) for name, suite in suites.SUITES.items()}
    assert counts == listed, "a case is listed twice"
    published = {"memory": 46, "unseen": 5, "awkward": 11, "norms": 20, "gemm": 14, "conv": 41, "attention": 12}
    assert published.items() <= counts.items()


def test_a_suite_goes_on_where_it_stopped(device, tiny, tmp_path):
    path = tmp_path / "results.json"
    options = ("bench", "memory", "--seconds", "0", "--peers", "none", "-o", str(path))
    run(*options, "--only", "8x8")
    [first] = json.loads(path.read_text())["cases"]
    assert "geometric mean" in run(*options).stdout
    kept, second = json.loads(path.read_text())["cases"]
    assert (kept, second["config_id"]) == (first, tiny[1].config_id)
    assert set(second["seconds"]) == {"tuned", "default", "local size", "copy"}


@pytest.mark.parametrize("marked", [False, True], ids=["a file of release 0.1", "a later one"])
def test_cases_that_other_code_timed_are_kept_and_named(device, tiny, tmp_path, marked):
    path = tmp_path / "results.json"
    options = ("bench", "memory", "--seconds", "0", "--peers", "none", "-o", str(path), "--only", "8x8")
    assert "Another version" not in run(*options).stderr
    content = json.loads(path.read_text())
    marks = dict.fromkeys(content.pop("code"), "0" * 16)
    path.write_text(json.dumps(content | {"code": marks} if marked else content))
    later = run(*options, "--json")
    assert json.loads(later.stdout)["cases"] == content["cases"]
    assert "Another version timed 1 of 1 cases" in later.stderr
    assert "Another version" not in run(*options, "--again").stderr


def test_a_peer_with_a_wrong_answer_is_marked(device, tiny, monkeypatch):
    wrong = Contender(lambda: None, lambda: None, lambda: np.zeros(tiny[0].output.shape, np.float32))
    monkeypatch.setattr(peers, "contenders", lambda *_: {"zeros": wrong})
    [case] = running.measure_cases(tiny[:1], device, ["zeros"])
    assert case.wrong == ["zeros"]
