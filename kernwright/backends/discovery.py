"""Finding devices, and choosing one."""

import contextlib
import functools
import importlib
import itertools
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from kernwright.backends import agent_command
from kernwright.backends.advice import how_to_get_a_device
from kernwright.backends.device import Address, Device
from kernwright.core.digest import digest
from kernwright.core.errors import DeviceError, invalid
from kernwright.store.binaries import BinaryCache
from kernwright.store.home import cache_path

if TYPE_CHECKING:
    from kernwright.backends.agent import Agent

#: Each is a module of this package with Array, DRIVER_ERRORS, list_devices and device_of. With it stands the
#: module that defines its arrays.
_BACK_ENDS = {"opencl": "pyopencl.array", "gles": "kernwright.backends.gles", "vulkan": "kernwright.backends.vulkan"}
#: An agent's devices have arrays of one type, whatever their API.
_ARRAY_MODULES = {**_BACK_ENDS, "agent": "kernwright.backends.agent"}
#: These also have `advice`, which says what to install.
_OPTIONAL = ("gles", "vulkan")
#: The files in /dev through which OpenGL ES drivers reach a GPU.
_GPU_FILES = ("dri/renderD*", "nvidia[0-9]*", "nvhost-gpu", "nvgpu", "mali*", "kgsl*", "galcore", "pvr*", "dxg")
_PROBE_SECONDS = 120

_lock = threading.RLock()
_listed: dict[str, list[Device]] = {}
#: What the back ends found, and could not list.
_notes: list[str] = []
_faults: dict[Address, str | None] = {}
_chosen: dict[Any, Device] = {}
#: What --agent has named.
_given_agents: list["Agent"] = []


@functools.cache
def back_end(api: str) -> ModuleType:
    return importlib.import_module(f"kernwright.backends.{api}")


def devices() -> list[Device]:
    """The devices that work, the best first. If KERNWRIGHT_AGENT is set, they are those of that agent."""
    return list(_working(agent=_usual_agent()))


def get_device(device: Device | str | int | None = None) -> Device:
    """Chooses a device: "gpu", "cpu", "opencl", "vulkan", "gles", an index into `devices()`, or part of a name.

    Without an argument it is the one that KERNWRIGHT_DEVICE names, or else the best GPU, or else a CPU.
    """
    if isinstance(device, Device):
        return device
    wanted = _checked(os.environ.get("KERNWRIGHT_DEVICE", "") if device is None else device)
    key = (agent := _usual_agent()), wanted
    if key not in _chosen:
        argument = "KERNWRIGHT_DEVICE" if device is None else "device"
        _chosen[key] = _find(str(wanted).strip().lower(), argument, wanted, agent)
    return _chosen[key]


def connect(command: Sequence[str | os.PathLike[str]] | str, device: str | int | None = None) -> Device:
    """A device of another machine, through the agent that `command` starts there, such as ["ssh", "board", "./agent"].

    `device` chooses among the agent's devices as in `get_device`. Each call gives a new device, with its own agent.
    """
    wanted = _checked("" if device is None else device)
    return _find(str(wanted).strip().lower(), "device", wanted, _new_agent("command", command))


@contextlib.contextmanager
def through_agent(command: str) -> Iterator[None]:
    """Makes `devices` and `get_device` choose among an agent's devices, in every thread."""
    _given_agents.append(agent := _new_agent("--agent", command))
    try:
        yield
    finally:
        _given_agents.remove(agent)
        for key in [key for key in _chosen if key[0] is agent]:
            del _chosen[key]


def is_through_agent() -> bool:
    return bool(_given_agents)


def _usual_agent() -> "Agent | None":
    if _given_agents:
        return _given_agents[-1]
    return _named_agent(named) if (named := os.environ.get(agent_command.VARIABLE)) else None


@functools.cache
def _named_agent(command: str) -> "Agent":
    return _new_agent(agent_command.VARIABLE, command)


def _new_agent(argument: str, command: Any) -> "Agent":
    agent: Agent = back_end("agent").Agent(agent_command.parse_command(argument, command))
    return agent


def _checked(wanted: Any) -> Any:
    if isinstance(wanted, bool) or not (isinstance(wanted, str) or hasattr(wanted, "__index__")):
        raise invalid("device", wanted, "a device, 'gpu', 'cpu', 'vulkan', 'gles', an index or a part of a name")
    return wanted


def _find(text: str, argument: str, given: Any, agent: "Agent | None" = None) -> Device:
    if text.isdecimal() and len(text) < 3:
        match = next(itertools.islice(_working(agent=agent), int(text), None), None)
    else:
        match = next(_working(text, agent), None)
    if match:
        return match
    every = list(_working(agent=agent))
    faults = _probe_faults(agent)
    if agent:
        place, hints = "through the agent", [*faults, *agent.notes]
    else:
        place, hints = "here", [*faults, back_end(text).advice()] if text in _OPTIONAL else []
    if not every:
        first = "No working device was found through the agent." if agent else "No working device was found."
        raise DeviceError("\n".join([first, *(hints if agent or hints else [*faults, how_to_get_a_device()])]))
    names = ", ".join(f"{index} ({device.info.key}, {device.info.kind})" for index, device in enumerate(every))
    raise invalid(argument, given, "\n".join([f"one of the devices {place}: {names}", *hints]))


def passed_over() -> list[str]:
    """Why each device or driver that `devices` has left out is of no use."""
    agent = _usual_agent()
    return [*_probe_faults(agent), *(agent.notes if agent else _notes)]


def _probe_faults(agent: "Agent | None") -> list[str]:
    listed = (device for api in _BACK_ENDS for device in _devices_at(agent, api))
    return [f"{own.name} is listed, but {fault}" for own in listed if (fault := _faults.get(own.address))]


def _working(text: str = "", agent: "Agent | None" = None) -> Iterator[Device]:
    """Lazily, so that a back end loads and a device is probed only if no better device will do."""
    keyword = text in ("gpu", "cpu", *_BACK_ENDS)
    for api, cpus in _search_order(agent is not None or _shows_a_gpu()):
        if (text in _BACK_ENDS and text != api) or text == ("gpu" if cpus else "cpu"):
            continue
        listed = [device for device in _devices_at(agent, api) if (device.info.kind == "cpu") == cpus]
        for device in sorted(listed, key=lambda device: (device.info.kind != "gpu", -device.info.compute_units)):
            matches = text in (device.info.kind, api) if keyword else text in device.info.key.lower()
            if matches and _fault(device) is None:
                yield device


def _search_order(may_have_a_gpu: bool) -> list[tuple[str, bool]]:
    """Back ends, each with whether to take its CPUs or its other devices.

    To ask EGL for a GPU is to start Mesa and its LLVM. Where there is no sign of one, OpenCL's CPUs are tried first.
    Vulkan needs no Python package, so it follows OpenCL's CPUs: a driver that merely is there must not change the
    device, and with it the type of the arrays, that a program gets by default.
    """
    middle = [("gles", False), ("opencl", True)]
    last = [("vulkan", False), ("gles", True), ("vulkan", True)]
    return [("opencl", False), *(middle if may_have_a_gpu else reversed(middle)), *last]


def _shows_a_gpu() -> bool:
    return any(path for pattern in _GPU_FILES for path in Path("/dev").glob(pattern))


def _devices_of(api: str) -> list[Device]:
    with _lock:
        if api not in _listed:
            _listed[api] = back_end(api).list_devices(_notes)
        return _listed[api]


def _devices_at(agent: "Agent | None", api: str) -> list[Device]:
    with _lock:
        return agent.devices_of(api) if agent else _devices_of(api)


def at_address(address: Address) -> Device:
    """An address with an agent's command starts an agent."""
    if address.agent:
        reopened: Device = back_end("agent").reopen(address)
        return reopened
    for device in _devices_of(address.api):
        if device.address == address:
            return device
    raise DeviceError(f"there is no {address.api} device at position {address.position}")


def is_device_array(value: Any) -> bool:
    kind: type = type(value)
    return _api_of(kind) is not None


def device_of(argument: str, array: Any) -> Device:
    """The device that holds an array, with the array's own queue."""
    kind: type = type(array)
    api = _api_of(kind)
    assert api is not None
    device: Device = back_end(api).device_of(argument, array)
    return device


@functools.cache
def _api_of(kind: type) -> str | None:
    # No array can exist before the module that defines it has loaded, and asking must not load it.
    loaded = (api for api, module in _ARRAY_MODULES.items() if module in sys.modules)
    return next((api for api in loaded if issubclass(kind, back_end(api).Array)), None)


def child_environment() -> dict[str, str]:
    """Lets another Python process import what this one can, however the package got onto its path."""
    paths = [str(Path(__file__).parents[2]), *filter(None, sys.path[1:])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths))}


def _fault(device: Device) -> str | None:
    """Why a listed device does not work. A broken driver can abort the process, so another process tries it.

    Success is remembered on disk. Failure is not, since installing what was missing must be enough to cure it.
    """
    with _lock:
        address = device.address
        if address not in _faults or (address.agent and _faults[address]):  # A link may have come back.
            cache = BinaryCache(cache_path() / "devices")
            key = digest([device.info.key, device.info.driver, "agent" if address.agent else sys.prefix])
            _faults[address] = None if cache.get(key) else _probe(address)
            if _faults[address] is None and not cache.get(key):
                cache[key] = b"works"
        return _faults[address]


def _probe(address: Address) -> str | None:
    command = [sys.executable, "-P", "-m", "kernwright.runtime.probe", address.to_json()]
    try:
        done = subprocess.run(
            command, env=child_environment(), stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"a test kernel did not finish in {_PROBE_SECONDS} s."
    last_lines = done.stderr.decode(errors="replace").strip().splitlines()[-2:]
    return (
        f"a test kernel failed on it: {' '.join(last_lines) or f'status {done.returncode}'}"
        if done.returncode
        else None
    )
