"""The search, on synthetic spaces whose optimum is known."""

import itertools
import logging
import math
import random
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import optuna
import pytest

from kernwright.tuner.strategy import Search, search

Config = dict[str, Any]
Measure = Callable[[Config], float | None]


def grid(**knobs: Sequence[Any]) -> list[Config]:
    return [dict(zip(knobs, values, strict=True)) for values in itertools.product(*knobs.values())]


SPACE = grid(width=[1, 2, 4, 8, 16], rows=[1, 2, 4, 7, 8], size=[0, 32, 64, 128, 256, 512], unroll=range(1, 9))
SPACE = [config | {"staged": staged} for config in SPACE for staged in (False, True)]


def bowl(config: Config) -> float:
    """1 at the optimum. The best width depends on another knob."""
    width = abs(math.log2(config["width"]) - (3 if config["staged"] else 1))
    rest = abs(config["rows"] - 7) / 10 + abs(config["size"] - 128) / 500 + abs(config["unroll"] - 3) / 20
    return float(1 + 0.3 * width + rest + (0 if config["staged"] else 0.2))


def run(configs: list[Config], measure: Measure, trials: int, seed: int = 0) -> tuple[Config | None, list[Config]]:
    measured: list[Config] = []

    def record(config: Config) -> float | None:
        measured.append(config)
        return measure(config)

    return search(configs, record, trials=trials, seed=seed), measured


def ask_many(chooser: Search, count: int) -> list[int]:
    return [index for _ in range(count) if (index := chooser.ask()) is not None]


def test_finds_the_optimum_of_a_noisy_space_with_failures() -> None:
    noise = random.Random(0)

    def measure(config: Config) -> float | None:
        return None if config["width"] * config["rows"] > 64 else bowl(config) * noise.gauss(1, 0.015)

    winners = [run(SPACE, measure, 60, seed)[0] for seed in range(5)]
    assert statistics.mean(bowl(winner) if winner else math.inf for winner in winners) < 1.03


def test_keeps_to_the_budget_and_returns_the_fastest_member_itself() -> None:
    best, measured = run(SPACE, bowl, 40)
    assert len({id(config) for config in measured}) == len(measured) == 40
    assert best is min(measured, key=bowl)


def test_the_seed_decides_the_sequence() -> None:
    assert run(SPACE, bowl, 35, seed=1) == run(SPACE, bowl, 35, seed=1) != run(SPACE, bowl, 35, seed=-2)


def test_knob_names_do_not_matter() -> None:
    renamed = [{name[::-1]: value for name, value in config.items()} for config in SPACE]
    _, measured = run(renamed, lambda config: bowl({name[::-1]: value for name, value in config.items()}), 30)
    assert [list(config.values()) for config in measured] == [list(c.values()) for c in run(SPACE, bowl, 30)[1]]


def test_sweeps_a_space_that_fits_and_counts_duplicates_once() -> None:
    configs = grid(a=[1, 2, 3], b=[1, 2])
    reordered = [dict(reversed(config.items())) for config in configs]
    assert run(configs + reordered, lambda config: 1 / (config["a"] + config["b"]), 6) == (configs[-1], configs)


@pytest.mark.parametrize("failure", [None, math.nan, math.inf, -math.inf])
def test_no_winner_when_everything_fails(failure: float | None) -> None:
    best, measured = run(SPACE, lambda config: failure, 20)
    assert best is None and len(measured) == 20


def test_no_winner_when_nothing_is_measured() -> None:
    assert run([], bowl, 5) == run(SPACE, bowl, 0) == (None, [])


def test_zero_is_a_time() -> None:
    best, _ = run(SPACE, lambda config: float(abs(config["unroll"] - 3)), 30)
    assert best is not None and best["unroll"] == 3


@pytest.mark.parametrize("trials", [-1, 2.5, "3", None, True])
def test_rejects_a_bad_budget(trials: Any) -> None:
    with pytest.raises(ValueError, match="trials must be a non-negative integer"):
        search(SPACE, bowl, trials=trials)


@pytest.mark.parametrize("index", [-1, len(SPACE)])
def test_rejects_an_index_outside_the_space(index: int) -> None:
    with pytest.raises(IndexError, match="outside a space"):
        Search(SPACE).tell(index, 1.0)


@pytest.mark.parametrize(
    "configs",
    [
        [],
        [{}],
        [{"a": 1}] * 30,
        [*grid(a=[None, "auto", 0, 1.5, -4], b=[True, False], c="xyz"), {}, *grid(d=range(20))],
    ],
)
def test_hands_out_every_config_once(configs: list[Config]) -> None:
    chooser, times, asked = Search(configs), random.Random(0), []
    while batch := ask_many(chooser, 3):
        asked += batch
        for index in reversed(batch):
            chooser.tell(index, times.random() if index % 5 else None)
    assert sorted(asked) == list(range(len(configs)))


def test_never_asks_for_what_was_reserved_or_told() -> None:
    chooser = Search(SPACE[:40])
    for index in range(10):
        chooser.reserve(index)
        chooser.tell(10 + index, bowl(SPACE[10 + index]))
    assert sorted(ask_many(chooser, 40)) == list(range(20, 40))


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_algorithm_is_tried_early_and_searched(seed: int) -> None:
    configs = [config | {"algorithm": "direct"} for config in SPACE] + grid(algorithm=["tiled"], tile=range(1, 21))
    best, measured = run(configs, lambda c: bowl(c) if "rows" in c else 0.8 + abs(c["tile"] - 13) / 5, 60, seed)
    assert {config["algorithm"] for config in measured[:2]} == {"direct", "tiled"}
    assert best == {"algorithm": "tiled", "tile": 13}


def test_converges_with_sixteen_configs_pending() -> None:
    found = []
    for seed in range(3):
        chooser = Search(SPACE, seed)
        queue = ask_many(chooser, 16)
        assert len({SPACE[index]["width"] for index in queue}) >= 4
        for position in range(80):
            chooser.tell(queue[position], bowl(SPACE[queue[position]]))
            queue += ask_many(chooser, 1)
        assert len(set(queue)) == len(queue)
        found.append(min(bowl(SPACE[index]) for index in queue[:80]))
    assert statistics.mean(found) < 1.03


def test_builds_on_many_earlier_results() -> None:
    chooser = Search(SPACE)
    for index, config in enumerate(SPACE):
        if bowl(config) > 1.15 and index % 3:
            chooser.tell(index, bowl(config))
    assert min(bowl(SPACE[index]) for index in ask_many(chooser, 20)) == 1


def test_optuna_takes_part_quietly(monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture) -> None:
    proposals = []
    ask = optuna.Study.ask

    def spy(study: optuna.Study, *arguments: Any) -> optuna.Trial:
        proposals.append(study.sampler)
        return ask(study, *arguments)

    monkeypatch.setattr(optuna.Study, "ask", spy)
    monkeypatch.setattr(logging.getLogger("optuna"), "propagate", True)
    with caplog.at_level(logging.DEBUG, logger="optuna"):
        run(SPACE, bowl, 40)
        assert optuna.logging.get_verbosity() == logging.DEBUG
    assert proposals and all(isinstance(sampler, optuna.samplers.TPESampler) for sampler in proposals)
    assert not caplog.records


def test_importing_the_search_does_not_import_optuna() -> None:
    code = "import sys, kernwright.tuner.strategy; sys.exit('optuna' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_doubted_configs_come_later_and_are_still_found():
    configs = [{"a": a, "b": b} for a in range(1, 21) for b in range(1, 21)]
    doubts = [float(config["a"] > 10) for config in configs]
    chooser, asked = Search(configs, 0, doubts), []
    for _ in range(60):
        asked.append(configs[index := chooser.ask()])
        chooser.tell(index, 1 + abs(asked[-1]["a"] - 17) + abs(asked[-1]["b"] - 4))
    assert all(config["a"] <= 10 for config in asked[:6])
    assert configs[chooser.best] == {"a": 17, "b": 4}
