"""Adds to a plan the copies that fill its bundles."""

from dataclasses import fields, replace

from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.bundle import BUNDLE, BundledLaunch, Member
from kernwright.codegen.dialect import WORD, ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import Axis, View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import U32, unsigned
from kernwright.core.plan import Buffer, Launch, Plan
from kernwright.core.problem import Problem
from kernwright.core.tensor import TensorSpec


def with_bundles(plan: Plan, problem: Problem, device: DeviceInfo) -> Plan:
    """A bundle of constants is filled once. Any other is filled before each launch that reads it."""
    buffers, launches = list(plan.buffers), list[Launch]()
    fixed = {*problem.constants, *(own.name for own in plan.with_role("prepared", "table"))}
    for launch in plan.launches:
        if isinstance(launch, BundledLaunch):
            once = launch.once or all(member.name in fixed for member in launch.members)
            spec = TensorSpec(launch.members[-1].end // WORD, U32)
            bundle = Buffer(f"{BUNDLE}{len(buffers)}", "prepared" if once else "scratch", spec)
            buffers.append(bundle)
            launches += [_copy(member, bundle, device, once) for member in launch.members]
            launch = _reading(launch, bundle.name)
        launches.append(launch)
    return Plan(tuple(buffers), tuple(launches))


def _copy(member: Member, bundle: Buffer, device: DeviceInfo, once: bool) -> Launch:
    """A work-item copies one word, or one element if that is larger."""
    size, reach = member.itemsize, member.reach
    together, words = ceil_div(WORD, size), ceil_div(size, WORD)
    ahead = reach.start % together
    count = ceil_div(ahead + len(reach), together)
    source = View(member.name, unsigned(size), {"i": Axis(len(reach), 1)}, size, bits=True, start=reach.start)
    first = (member.offset + reach.start - ahead) * size // WORD
    target = View(bundle.name, U32, {"i": Axis(count, words), "word": Axis(words, 1)}, WORD, bits=True, start=first)
    context = {"together": together, "ahead": ahead, "words": words}
    tiling = Tiling("ops/bundle.jinja", {"x": source, "words_of": target}, Grid({"i": count}), 1, context)
    return tiling.launch(f"{bundle.name}_{member.name}", device, None, once=once)


def _reading(launch: BundledLaunch, name: str) -> Launch:
    arguments = tuple(replace(own, buffer=name) if own.buffer == BUNDLE else own for own in launch.arguments)
    return replace(Launch(*(getattr(launch, own.name) for own in fields(Launch))), arguments=arguments)
