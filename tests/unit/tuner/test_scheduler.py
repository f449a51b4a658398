import socket

import pytest

from kernwright import DeviceError, InvalidArgumentError
from kernwright.tuner.cluster import scheduler

pytest.importorskip("distributed")


@pytest.mark.parametrize("address", ["", " ", "tcp://127.0.0.1", "tcp://127.0.0.1:port", "pigeon://127.0.0.1:1"])
def test_a_bad_address_is_refused(address):
    with pytest.raises(InvalidArgumentError, match="the scheduler is"):
        scheduler.Scheduler(address)


@pytest.mark.parametrize("prefix", ["tcp://", ""])
def test_a_scheduler_that_does_not_answer_is_reported(monkeypatch, prefix):
    monkeypatch.setattr(scheduler, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(DeviceError, match="no Dask scheduler answered"):
            scheduler.Scheduler(f"{prefix}127.0.0.1:{deaf.getsockname()[1]}")
