"""Our Vulkan structures against the C headers. A field in the wrong place would go unseen until some driver read it."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from kernwright.backends.vulkan import structs
from kernwright.backends.vulkan.functions import SIGNATURES

HEADER = Path("/usr/include/vulkan/vulkan_core.h")
pytestmark = pytest.mark.skipif(not HEADER.exists() or not shutil.which("cc"), reason="needs Vulkan's headers and cc")


def claims(kind, header):
    name = f"Vk{kind.__name__}"
    yield f"sizeof({name}) == {ctypes.sizeof(kind)}"
    for field, _ in kind._fields_:
        if not field.startswith("_"):
            place = getattr(kind, field)
            yield f"offsetof({name}, {field}) == {place.offset} && sizeof((({name} *)0)->{field}) == {place.size}"
    if kind.structure_type is not None:
        constants = {own.replace("_", ""): own for own in re.findall(r"VK_STRUCTURE_TYPE_(\w+) = ", header)}
        yield f"VK_STRUCTURE_TYPE_{constants[kind.__name__.upper()]} == {kind.structure_type}"


def test_sizes_offsets_and_structure_types():
    header = HEADER.read_text()
    kinds = structs.Struct.__subclasses__()
    known = [kind for kind in kinds if f"typedef struct Vk{kind.__name__} " in header]
    # Debian 12's headers are older than cooperative matrices.
    assert all("CooperativeMatrix" in kind.__name__ for kind in kinds if kind not in known)
    lines = [f'_Static_assert({claim}, "{claim}");' for kind in known for claim in claims(kind, header)]
    source = "\n".join(["#include <stddef.h>", "#include <vulkan/vulkan.h>", *lines])
    done = subprocess.run(["cc", "-fsyntax-only", "-xc", "-"], input=source, capture_output=True, text=True)
    assert not done.returncode, re.findall("error: .*", done.stderr)


def test_functions_have_their_number_of_parameters_and_their_result():
    declared = re.findall(r"typedef (\w+) \(VKAPI_PTR \*PFN_vk(\w+)\)\((.*)\);", HEADER.read_text())
    known = {name: (result == "VkResult", parameters.count(",") + 1) for result, name, parameters in declared}
    ours = {name: (own[0] == "r", len(own) - 2) for name, own in SIGNATURES.items() if "CooperativeMatrix" not in name}
    assert ours == {name: known[name] for name in ours}
