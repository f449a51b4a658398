"""The records, each with what is known about its problem and its device."""

import contextlib
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernwright.core.errors import DatabaseError, DeviceError, InvalidArgumentError, KernwrightError
from kernwright.core.records import Record
from kernwright.report.formats import time_text
from kernwright.report.validity import RecordChecker, Validity
from kernwright.report.wording import printable
from kernwright.store.database import Database
from kernwright.store.entries import Build, StoredCeilings, StoredProblem
from kernwright.tuner.ceilings import measure_ceilings, measure_flops

_CANDIDATES_SHOWN = 8
#: A device that now computes this many times as fast as its ceiling was busy when that was measured.
_UNDERRATED = 1.15


@dataclass(frozen=True)
class Summary:
    record: Record
    problem: StoredProblem
    validity: Validity

    @property
    def gain(self) -> float | None:
        return self.record.default_seconds and self.record.default_seconds / self.record.seconds

    @property
    def bandwidth(self) -> float:
        """Counts each tensor once, however often the kernel reads it."""
        return self.problem.bytes_moved / self.record.seconds

    @property
    def flops(self) -> float:
        return self.problem.flops / self.record.seconds

    def to_json(self) -> dict[str, Any]:
        shared = ("config_id", "device", "driver", "config", "seconds", "default_seconds", "trials")
        return {
            **{name: getattr(self.record, name) for name in shared},
            "gain": self.gain,
            "state": self.validity.state,
            "reason": self.validity.reason,
            "created": time_text(self.record.created),
        }


class Survey:
    """Reads the records once and holds no lock, since judging them and measuring a device can take seconds."""

    def __init__(self, database: Database, device: str | None = None) -> None:
        """`device` is a part of a name, and narrows the survey to the devices that have it."""
        self.database = database
        with database.reading() as tables:
            self._records, self.problems = tables.records(), tables.problems()
            known, self._ceilings = tables.devices(), tables.ceilings()
        self._checker = RecordChecker(self.problems, known)
        self._confirmed = set[str]()
        self._driver = {key: own.info.driver for key, own in known.items()}
        self.devices = [key for key, own in known.items() if _is_named(device or "", key, own.info.kind, own.info.api)]
        if device and not self.devices:
            raise KernwrightError(f"no device in the database matches {device!r}; it has {printable([*known])}")

    def summaries(self, wanted: Callable[[str], bool] = lambda config_id: True) -> list[Summary]:
        return [
            Summary(record, self.problems[record.config_id], self._checker.validity(record, seal, self._build))
            for record, seal in self._records
            if wanted(record.config_id) and record.device in self.devices
        ]

    def _build(self, record: Record) -> Build:
        with self.database.reading() as tables:
            return tables.build(record)

    def resolve(self, prefix: str) -> str:
        """The one config id that starts so."""
        matches = [prefix] if prefix in self.problems else [own for own in self.problems if own.startswith(prefix)]
        if not matches:
            raise KernwrightError(
                f"no config id starts with {prefix!r}; `kernwright db list` shows those that are tuned"
            )
        if len(matches) > 1:
            shown = [*map(printable, matches[:_CANDIDATES_SHOWN]), *["..."] * (len(matches) > _CANDIDATES_SHOWN)]
            raise InvalidArgumentError("\n  ".join([f"{len(matches)} config ids start with {prefix!r}:", *shown]))
        return matches[0]

    def measure_all(self, announce: Callable[[str], None]) -> None:
        """Makes sure of the ceilings of every attached device that has a record."""
        for key in dict.fromkeys(record.device for record, _ in self._records):
            self.ceilings(key, announce)

    def ceilings(self, key: str, announce: Callable[[str], None], again: bool = False) -> StoredCeilings | None:
        """Measures an attached device, unless that was done under this driver and the result still stands."""
        stored = self._ceilings.get(key)
        device = self._checker.attached(key, self._driver[key])
        if device is None or key in self._confirmed:
            return stored
        self._confirmed.add(key)
        earlier = stored if stored and stored.driver == device.info.driver and not again else None
        try:
            if earlier and measure_flops(device) < _UNDERRATED * earlier.flops:
                return earlier
            announce(f"Measuring the bandwidth and the FLOP/s of {key}.")
            bandwidth, flops = measure_ceilings(device)
        except (DeviceError, InvalidArgumentError) as error:
            warnings.warn(f"{key} could not be measured: {error}", stacklevel=2)
            return stored
        if earlier:
            bandwidth, flops = max(bandwidth, earlier.bandwidth), max(flops, earlier.flops)
        measured = self._ceilings[key] = StoredCeilings(key, device.info.driver, bandwidth, flops, time.time())
        # A read-only database only means measuring again next time.
        with contextlib.suppress(DatabaseError), self.database.writing() as tables:
            tables.check()
            tables.put_ceilings(measured)
        return measured


def _is_named(text: str, key: str, *keywords: str) -> bool:
    return text.lower() in key.lower() or text.lower() in keywords
