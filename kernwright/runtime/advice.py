"""How to get a working device on this system."""

import platform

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
    return "\n".join(lines)
