"""Puts a description's questions to a Vulkan driver in this process."""

import ctypes
import functools
import os
from collections.abc import Iterable

from kernwright.backends.questions import Answers, Question, Topic
from kernwright.backends.vulkan import structs
from kernwright.backends.vulkan.compiler import Compiler
from kernwright.backends.vulkan.description import Description, describe
from kernwright.backends.vulkan.functions import Functions, answer, listed
from kernwright.backends.vulkan.instance import VULKAN_1_1, Instance


def described(instance: Instance, physical: int, compiler: Compiler) -> Description | None:
    vk = instance.vk
    if answer(structs.PhysicalDeviceProperties, vk.GetPhysicalDeviceProperties, physical).apiVersion < VULKAN_1_1:
        return None
    description = describe(functools.partial(_ask, vk, physical), os.cpu_count() or 1, compiler)
    return description and description._replace(physical=physical)


def _ask(vk: Functions, physical: int, questions: Iterable[Question]) -> Answers:
    return Answers({question: _answer(vk, physical, question) for question in questions})


def _answer(vk: Functions, physical: int, question: Question) -> bytes:
    match question.topic:
        case Topic.VK_MEMORY:
            return bytes(answer(structs.PhysicalDeviceMemoryProperties, vk.GetPhysicalDeviceMemoryProperties, physical))
        case Topic.VK_QUEUE_FAMILIES:
            found = listed(structs.QueueFamilyProperties, vk.GetPhysicalDeviceQueueFamilyProperties, physical)
            return b"".join(map(bytes, found))
        case Topic.VK_EXTENSIONS:
            found = listed(structs.ExtensionProperties, vk.EnumerateDeviceExtensionProperties, physical, None)
            return b"".join(map(bytes, found))
        case Topic.VK_MATRICES:
            ask = vk.GetPhysicalDeviceCooperativeMatrixPropertiesKHR
            found = listed(structs.CooperativeMatrixPropertiesKHR, ask, physical)
            return b"".join(structs.body_of(own)[: ctypes.sizeof(structs.MatrixProperties)] for own in found)
        case Topic.VK_PROPERTIES:
            head, fill = structs.PhysicalDeviceProperties2(), vk.GetPhysicalDeviceProperties2
        case _:
            head, fill = structs.PhysicalDeviceFeatures2(), vk.GetPhysicalDeviceFeatures2
    chain = [head] if question.name == head.sType else [head, structs.of_type(question.name)()]
    fill(physical, ctypes.byref(structs.linked(chain)))
    return structs.body_of(chain[-1])
