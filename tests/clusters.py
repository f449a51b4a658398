"""A cluster of real worker processes, on loopback."""

import contextlib
import subprocess
import sys

import pytest

from kernwright.backends.discovery import child_environment
from kernwright.tuner.budget import Budget
from kernwright.tuner.cluster import client
from tests.faulty import eventually

distributed = pytest.importorskip("distributed")

# Workers on one machine can pose as other hosts, devices or versions.
WORKER = """
import asyncio, dataclasses, socket, sys
import distributed, kernwright
address, host, name, version = sys.argv[1:]
socket.gethostname = lambda: host
kernwright.__version__ = version or kernwright.__version__
if name:
    from kernwright.tuner.cluster import remote
    survey = remote.survey
    def posing(*given):
        offer = survey(*given)
        return offer._replace(info=dataclasses.replace(offer.info, name=name))
    remote.survey = posing
async def main():
    async with distributed.Worker(address, host="127.0.0.1", nthreads=2, dashboard_address="127.0.0.1:0") as worker:
        await worker.finished()
asyncio.run(main())
"""


class Cluster:
    def __init__(self, local, stack, home):
        self.address, self.home, self._local, self._stack = local.scheduler_address, home, local, stack

    def add(self, *workers, **variables):
        """Each is (host, device name, version)."""
        environment = {**child_environment(), "KERNWRIGHT_HOME": str(self.home), **variables}
        started, count = [], len(self._local.scheduler.workers) + len(workers)
        for worker in workers:
            command = [sys.executable, "-c", WORKER, self.address, *worker]
            started.append(self._stack.enter_context(subprocess.Popen(command, env=environment)))
            self._stack.callback(started[-1].kill)
        eventually(lambda: len(self._local.scheduler.workers) == count)
        return started

    def tune(self, problems, device=None, **budget):
        return list(client.tune_on_cluster(problems, self.address, device, Budget(**budget)))


@contextlib.contextmanager
def cluster_at(home):
    """It has no workers yet. Those that are added get this home."""
    settings = {"n_workers": 0, "host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(**settings, scheduler_kwargs={"dashboard": False}) as local,
        contextlib.ExitStack() as stack,
    ):
        yield Cluster(local, stack, home)
