import platform

import pytest

from kernwright.backends.advice import how_to_get_a_device


@pytest.mark.parametrize(
    ("release", "machine", "command"),
    [
        ({"ID": "ubuntu", "ID_LIKE": "debian"}, "aarch64", "apt-get install pocl-opencl-icd"),
        ({"ID": "rocky", "ID_LIKE": "rhel centos fedora"}, "x86_64", "dnf install pocl"),
        ({"ID": "arch"}, "x86_64", "pacman -S pocl"),
        ({}, "riscv64", "your system's pocl package"),
    ],
)
def test_the_advice_suits_the_system(monkeypatch, release, machine, command):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: release)
    assert command in how_to_get_a_device()
    assert ("pocl-binary-distribution" in how_to_get_a_device()) == (machine == "x86_64")


@pytest.mark.skipif(platform.system() != "Linux", reason="the variable is Linux's")
def test_a_cache_folder_that_cannot_be_made_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "new"))
    assert "XDG_CACHE_HOME" not in how_to_get_a_device()
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/none/cache")
    assert "XDG_CACHE_HOME" in how_to_get_a_device()
