"""The agent's C sources. docs/agent.md describes its protocol."""

from importlib import resources

from kernwright.native import runtime_files


def agent_files() -> dict[str, str]:
    """The text of each file that `make` needs, by name. They belong in one folder."""
    own = (file for file in resources.files(__name__).iterdir() if file.name.endswith((".c", ".h", "Makefile")))
    return {**runtime_files(), **{file.name: file.read_text(encoding="utf-8") for file in own}}
