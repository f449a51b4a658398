"""What `kernwright check` found to be wrong on a device, under one driver."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kernwright.core.device_info import DeviceInfo
from kernwright.core.digest import digest
from kernwright.core.errors import KernwrightError
from kernwright.core.problem import Problem
from kernwright.store.files import write_file
from kernwright.store.home import database_path

FORMAT, VERSION = "kernwright-check", 1
#: Set to 0, it has every verdict passed over.
_VARIABLE = "KERNWRIGHT_VERDICTS"


class Verdict(NamedTuple):
    #: Optional features that the device is treated as lacking.
    features: tuple[str, ...] = ()
    #: Each is an operator, the type of its first input, and an algorithm that is not chosen for those.
    algorithms: tuple[tuple[str, ...], ...] = ()

    @staticmethod
    def of(device: DeviceInfo) -> "Verdict":
        path = verdict_path(device)
        if os.environ.get(_VARIABLE) == "0" or not os.path.exists(path):  # noqa: PTH110 (it never raises)
            return Verdict()
        try:
            content = json.loads(path.read_bytes())
            if (content["format"], content["version"]) != (FORMAT, VERSION):
                raise ValueError(f"it is not in format version {VERSION}")
            return Verdict(
                tuple(map(str, content["features"])), tuple(tuple(map(str, own)) for own in content["algorithms"])
            )
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise KernwrightError(f"{path} cannot be read ({error}); `kernwright check` writes it anew") from None

    def save(self, device: DeviceInfo) -> None:
        heading = {"format": FORMAT, "version": VERSION, "device": device.key, "driver": device.driver}
        write_file(verdict_path(device), json.dumps({**heading, **self._asdict()}, indent=1) + "\n")

    def barred(self, problem: Problem) -> list[str]:
        return [own[-1] for own in self.algorithms if own[:-1] == kind_of(problem)]


@contextlib.contextmanager
def passed_over() -> Iterator[None]:
    """In this process, and in the workers that it starts meanwhile."""
    usual, os.environ[_VARIABLE] = os.environ.get(_VARIABLE, "1"), "0"
    try:
        yield
    finally:
        os.environ[_VARIABLE] = usual


def kind_of(problem: Problem) -> tuple[str, str]:
    """Integers of one size share their kernels' code, and so their verdict."""
    dtype = problem.first_input.dtype
    return problem.op.name, f"{'float' if dtype.kind == 'f' else 'int'}{8 * dtype.itemsize}"


def verdict_path(device: DeviceInfo) -> Path:
    return database_path().with_name("checks") / f"{digest([device.key, device.driver])}.json"
