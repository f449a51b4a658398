"""A suite's figures, and the file that keeps them."""

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kernwright.core.digest import package_digest
from kernwright.core.errors import invalid
from kernwright.core.space import Config
from kernwright.store.files import write_file

FORMAT, VERSION = "kernwright-bench", 1
_OURS = ("tuned", "default", "local size", "copy")


@dataclass(frozen=True)
class Case:
    config_id: str
    bytes: int
    flops: int
    config: Config
    origin: str
    #: For one call: "tuned", "default", "local size" (the default at its best one), "copy", and each peer.
    seconds: dict[str, float]
    #: Peers whose answer was wrong. Their times count all the same, so that no ratio gains by it.
    wrong: list[str] = field(default_factory=list)

    @property
    def peers(self) -> list[str]:
        return [name for name in self.seconds if name not in _OURS]

    def ratio(self, name: str) -> float | None:
        """How many times as fast as `name` the tuned kernel is. "best peer" is the fastest of the peers."""
        times = [self.seconds[peer] for peer in self.peers] if name == "best peer" else [self.seconds.get(name)]
        known = [time for time in times if time]
        return min(known) / self.seconds["tuned"] if known else None


@dataclass
class Results:
    suite: str
    device: str
    driver: str
    cases: list[Case] = field(default_factory=list)
    #: By config id, the digest of the package that timed the case. Files of release 0.1 have none.
    code: dict[str, str] = field(default_factory=dict)

    def add(self, case: Case) -> None:
        """A case that has just been timed. It takes the place of an earlier one with its config id."""
        self.cases = list({own.config_id: own for own in (*self.cases, case)}.values())
        self.code[case.config_id] = package_digest()

    @property
    def stale(self) -> list[Case]:
        """The cases that other code than this timed."""
        return [case for case in self.cases if self.code.get(case.config_id) != package_digest()]

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **asdict(self)}

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, json.dumps(self.to_json(), indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "Results":
        try:
            content = json.loads(path.read_bytes())
            if (content["format"], content["version"]) != (FORMAT, VERSION):
                raise ValueError
            cases = [Case(**case) for case in content["cases"]]
            return Results(content["suite"], content["device"], content["driver"], cases, dict(content.get("code", {})))
        except (ValueError, KeyError, TypeError):
            raise invalid(
                "the results file", str(path), f"one that `kernwright bench` wrote, of version {VERSION}"
            ) from None


def summary(cases: Iterable[Case], name: str) -> tuple[float, float] | None:
    """The geometric mean and the worst of the ratios to `name`."""
    ratios: Sequence[float] = [ratio for case in cases if (ratio := case.ratio(name))]
    return (statistics.geometric_mean(ratios), min(ratios)) if ratios else None
