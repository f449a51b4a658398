"""What tuning leaves behind."""

import time
import uuid
from dataclasses import dataclass, field
from typing import Literal

from kernwright.core.space import Config

Status = Literal["ok", "wrong", "build_failed", "launch_failed", "crashed", "timeout"]


@dataclass(frozen=True)
class Trial:
    """One config, tried once on one device. `seconds` is None, and `reason` says why, unless the status is "ok"."""

    config_id: str
    device: str
    driver: str
    config: Config
    plan_hash: str
    status: Status
    seconds: float | None
    samples: tuple[float, ...] = ()
    reason: str = ""
    #: The generator that rendered the plan. While it is unchanged, the plan's hash need not be worked out again.
    generator: str = ""
    #: Put aside by a retune: kept, but no longer counted.
    set_aside: bool = False
    created: float = field(default_factory=time.time)
    #: Tells copies of one trial from two trials when databases are merged.
    uid: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class Record:
    """The winner for one problem on one device. `default_seconds` is None if the default failed."""

    config_id: str
    device: str
    driver: str
    config: Config
    plan_hash: str
    seconds: float
    default_seconds: float | None
    #: How many trials stood behind the final round. 0 if tuning was interrupted before it.
    trials: int
    created: float = field(default_factory=time.time)
