"""glslang, which turns GLSL into SPIR-V. Each shader gets a process, so that several compile at once."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kernwright.core.digest import digest
from kernwright.core.errors import BuildError, DeviceError
from kernwright.store.binaries import BinaryCache
from kernwright.store.home import cache_path

HOW_TO_GET_GLSLANG = (
    "Vulkan needs the shader compiler glslang, on the PATH or named by KERNWRIGHT_GLSLANG "
    "(on Debian: sudo apt-get install glslang-tools; a newer one: conda install -c conda-forge glslang)."
)
_SECONDS = 300


class Compiler:
    def __init__(self, program: str) -> None:
        self.program = program

    def compile(self, source: str) -> bytes:
        """SPIR-V for Vulkan 1.1. A BuildError holds the compiler's log."""
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "shader.spv")
            command = [self.program, "--stdin", "-S", "comp", "--target-env", "vulkan1.1", "-o", str(output)]
            try:
                done = subprocess.run(command, input=source.encode(), capture_output=True, timeout=_SECONDS)
            except (OSError, subprocess.TimeoutExpired) as error:
                raise DeviceError(f"{self.program} did not run: {error}. {HOW_TO_GET_GLSLANG}") from None
            if done.returncode or not output.exists():
                log = (done.stdout + done.stderr).decode(errors="replace").removeprefix("stdin").strip()
                raise BuildError(log or f"{self.program} ended with status {done.returncode}")
            return output.read_bytes()

    def accepts(self, source: str) -> bool:
        """Whether a shader compiles. The answer is remembered until the compiler's file changes."""
        status = Path(self.program).stat()
        cache = BinaryCache(cache_path() / "devices")
        key = digest([self.program, status.st_size, status.st_mtime_ns, source])
        if (known := cache.get(key)) is None:
            try:
                self.compile(source)
                known = cache[key] = b"yes"
            except BuildError:
                known = cache[key] = b"no"
        return known == b"yes"


def find_compiler() -> Compiler | None:
    """The one that KERNWRIGHT_GLSLANG names, or else one beside Python or on the PATH. The second name is the older."""
    named = os.environ.get("KERNWRIGHT_GLSLANG")
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    found = (shutil.which(name, path=folders) for name in ([named] if named else ["glslang", "glslangValidator"]))
    return next((Compiler(program) for program in found if program), None)
