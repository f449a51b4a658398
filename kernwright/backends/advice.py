"""How to get a working device on this system."""

import os
import platform

import platformdirs

_POCL_PACKAGES = {
    "debian": "sudo apt-get install pocl-opencl-icd",
    "fedora": "sudo dnf install pocl",
    "arch": "sudo pacman -S pocl",
    "suse": "sudo zypper install pocl",
    "alpine": "sudo apk add pocl",
}


def how_to_get_a_device() -> str:
    gpu = "For a GPU, install its maker's driver with OpenCL support."
    if platform.system() != "Linux":
        return f"{gpu} For the CPU, install PoCL (conda install -c conda-forge pocl) or Intel's OpenCL CPU runtime."
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    family = f"{release.get('ID', '')} {release.get('ID_LIKE', '')}"
    command = next(
        (line for name, line in _POCL_PACKAGES.items() if name in family), "install your system's pocl package"
    )
    lines = [gpu, f"For the CPU: {command}"]
    if platform.machine() == "x86_64":
        lines.append(
            "Or, without root: pip install pocl-binary-distribution (it needs ld, and libc's and libgcc's headers)"
        )
    caches = platformdirs.user_cache_path()
    if not os.access(caches if os.path.isdir(caches) else caches.parent, os.W_OK):  # noqa: PTH112 (is_dir may raise)
        lines.append(f"Drivers also need to write in {caches}, and cannot: set XDG_CACHE_HOME to another folder.")
    return "\n".join(lines)
