"""What a compiled shader declares. A driver checks none of it, and may crash on a shader that asks for too much."""

import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_HEADER_WORDS = 5
_EXECUTION_MODE, _CAPABILITY, _CONSTANT, _FUNCTION, _VARIABLE, _DECORATE, _MEMBER_DECORATE = 16, 17, 43, 54, 59, 71, 72
_BOOL, _INT, _FLOAT, _VECTOR, _MATRIX, _ARRAY, _STRUCT, _POINTER = 20, 21, 22, 23, 24, 28, 30, 32
_LOCAL_SIZE = 17
_NON_WRITABLE, _BINDING, _DESCRIPTOR_SET = 24, 33, 34
_WORKGROUP, _PUSH_CONSTANT, _STORAGE_BUFFER = 4, 9, 12
#: The capabilities GroupNonUniform..., and CooperativeMatrixKHR.
_SUBGROUP_CAPABILITIES = {*range(61, 69), 6022}


class Interface(NamedTuple):
    local_size: tuple[int, ...]
    #: For each binding of a storage buffer in set 0, whether the shader may write to it.
    writes: dict[int, bool]
    #: The bindings of its other resources, such as textures and uniform blocks.
    other_bindings: set[int]
    has_push_constants: bool
    shared_bytes: int
    uses_subgroups: bool


def interface_of(spirv: bytes) -> Interface:
    found: dict[int, list[Sequence[int]]] = {}
    #: The bytes of each type, or of what a pointer points to; the values of constants; and the members of blocks.
    sizes: dict[int, int] = {}
    values: dict[int, int] = {}
    members: dict[int, list[tuple[int, int]]] = {}
    for opcode, operands in _declarations(spirv):
        found.setdefault(opcode, []).append(operands)
        if opcode == _CONSTANT:
            values[operands[1]] = operands[2]
        elif _BOOL <= opcode <= _POINTER:
            sizes[operands[0]] = _size(opcode, operands, sizes, values)
        if opcode == _STRUCT:
            members[operands[0]] = [(operands[0], at) for at in range(len(operands) - 1)]
        elif opcode == _POINTER:
            members[operands[0]] = members.get(operands[2], [])
    decorations = {(own[0], own[1]): own[-1] for own in found.get(_DECORATE, ())}
    read_only = {(own[0], own[1]) for own in found.get(_MEMBER_DECORATE, ()) if own[2] == _NON_WRITABLE}
    variables = [tuple(own[:3]) for own in found.get(_VARIABLE, ())]
    writes: dict[int, bool] = {}
    others = set()
    for pointer, name, storage in variables:
        if (binding := decorations.get((name, _BINDING))) is None:
            continue
        if storage == _STORAGE_BUFFER and members[pointer] and not decorations.get((name, _DESCRIPTOR_SET)):
            writes[binding] = writes.get(binding, False) or not read_only.issuperset(members[pointer])
        else:
            others.add(binding)
    return Interface(
        next((tuple(own[2:]) for own in found.get(_EXECUTION_MODE, ()) if own[1] == _LOCAL_SIZE), (1, 1, 1)),
        writes,
        others,
        has_push_constants=any(storage == _PUSH_CONSTANT for _, _, storage in variables),
        shared_bytes=sum(sizes[pointer] for pointer, _, storage in variables if storage == _WORKGROUP),
        uses_subgroups=any(own[0] in _SUBGROUP_CAPABILITIES for own in found[_CAPABILITY]),
    )


def _declarations(spirv: bytes) -> Iterator[tuple[int, Sequence[int]]]:
    """The opcode and the operands of each instruction before the first function."""
    words, at = array.array("I", spirv), _HEADER_WORDS
    while at < len(words) and (opcode := words[at] & 0xFFFF) != _FUNCTION:
        length = max(words[at] >> 16, 1)
        yield opcode, words[at + 1 : at + length]
        at += length


def _size(opcode: int, operands: Sequence[int], sizes: dict[int, int], values: dict[int, int]) -> int:
    """Without padding, so the least that the type can take."""
    if opcode in (_INT, _FLOAT):
        return operands[1] // 8
    if opcode in (_VECTOR, _MATRIX, _ARRAY):
        return sizes.get(operands[1], 0) * (values.get(operands[2], 1) if opcode == _ARRAY else operands[2])
    if opcode == _STRUCT:
        return sum(sizes.get(member, 0) for member in operands[1:])
    return sizes.get(operands[2], 0) if opcode == _POINTER else 4 * (opcode == _BOOL)
