"""Devices on another machine, reached through the agent. docs/agent.md describes the protocol."""

from typing import Any

from kernwright.backends.agent.device import AgentDevice
from kernwright.backends.agent.listing import Agent, reopen
from kernwright.backends.agent.memory import Array
from kernwright.backends.device import Device

__all__ = ["Agent", "AgentDevice", "Array", "device_of", "reopen"]


def device_of(argument: str, array: Any) -> Device:
    device: Device = array._device
    return device
