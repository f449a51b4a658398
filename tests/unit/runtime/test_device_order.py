"""Which device is chosen, and which back ends are started to find it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from kernwright.backends import discovery
from kernwright.backends.families import device_name
from tests.examples import CPU, GLES, GPU

SOFTWARE = replace(GLES, name="llvmpipe", kind="cpu")


@pytest.mark.parametrize(
    ("present", "shows_a_gpu", "wanted", "chosen", "starts_egl"),
    [
        ([CPU, SOFTWARE], False, "", CPU, False),
        ([CPU, SOFTWARE], False, "0", CPU, False),
        ([CPU, SOFTWARE], False, "cpu", CPU, False),
        ([CPU, SOFTWARE], False, "1", SOFTWARE, True),
        ([CPU, SOFTWARE], False, "llvm", SOFTWARE, True),
        ([CPU, SOFTWARE], True, "", CPU, True),
        ([CPU, GLES, SOFTWARE], True, "", GLES, True),
        ([CPU, GLES], False, "gpu", GLES, True),
        ([CPU, GPU, GLES], True, "", GPU, False),
        ([GPU, SOFTWARE, GLES], True, "gles", GLES, True),
        ([SOFTWARE], False, "", SOFTWARE, True),
    ],
)
def test_the_choice(monkeypatch, present, shows_a_gpu, wanted, chosen, starts_egl):
    started = set()

    def devices_of(api):
        started.add(api)
        return [SimpleNamespace(info=info) for info in present if info.api == api]

    monkeypatch.setattr(discovery, "_devices_of", devices_of)
    monkeypatch.setattr(discovery, "_fault", lambda device: None)
    monkeypatch.setattr(discovery, "_shows_a_gpu", lambda: shows_a_gpu)
    assert (discovery._find(wanted, "device", wanted).info, "gles" in started) == (chosen, starts_egl)


@pytest.mark.parametrize(
    ("renderer", "name"),
    [
        ("llvmpipe (LLVM 15.0.6, 256 bits)", "llvmpipe"),
        ("NVIDIA H100 PCIe/PCIe/SSE2", "NVIDIA H100 PCIe"),
        ("AMD Radeon RX 6800 (navi21, LLVM 15.0.6, DRM 3.49, 6.1.0-13-amd64)", "AMD Radeon RX 6800"),
        ("Adreno (TM) 740", "Adreno (TM) 740"),
        ("Mali-G610 (Panfrost)", "Mali-G610 (Panfrost)"),
    ],
)
def test_a_name_outlasts_the_driver_s_version(renderer, name):
    assert device_name(renderer) == name
