"""Any text as a C99 string literal or inside a comment, and numbers as an array."""

import re
from collections.abc import Sequence

# C99 promises 4,095 characters in a literal and in a line, and an escaped byte takes four.
_LONGEST_PIECE = 500
_ESCAPES = {ord("\n"): "\\n", ord("\t"): "\\t", ord('"'): '\\"', ord("\\"): "\\\\"}


def string(text: str) -> str:
    """One literal, cut short if the text is too long for it."""
    return _literal(text.encode(errors="replace")[:_LONGEST_PIECE])


def pieces(text: str) -> list[str]:
    """Literals that join up to the text: one for each line, or several for a long one."""
    lines = text.encode().splitlines(keepends=True)
    return [_literal(line[at : at + _LONGEST_PIECE]) for line in lines for at in range(0, len(line), _LONGEST_PIECE)]


def _literal(content: bytes) -> str:
    # An octal escape ends after three digits, where a hexadecimal one would swallow what follows.
    escaped = "".join(_ESCAPES.get(byte) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}") for byte in content)
    return '"' + re.sub(r"(?<=\?)\?", r"\\?", escaped) + '"'  # Two question marks in a row may start a trigraph.


def comment(text: object) -> str:
    """Keeps only what can neither end a block comment, nor start one, nor continue a line."""
    return re.sub(r"[^ -~]|[*?\\]", "_", str(text))[:_LONGEST_PIECE]


def words(values: Sequence[int]) -> list[str]:
    """The lines of an array of uint32_t."""
    return [" ".join(f"{value:#x}," for value in values[at : at + 10]) for at in range(0, len(values), 10)]
