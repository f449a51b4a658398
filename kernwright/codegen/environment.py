"""The Jinja environment of the built-in templates, and the layout of what they emit."""

from functools import cache

import jinja2
from jinja2.environment import TemplateModule


@cache
def environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("kernwright", "templates"),
        undefined=jinja2.StrictUndefined,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )


def macros(template: str) -> TemplateModule:
    return environment().get_template(template).module


def indented(source: str) -> str:
    """Indents by braces and drops repeated blank lines, so that a template can be laid out for its own reader.

    A comment in a function waits for the line that it describes, so that adding one moves no blank line of the code.
    """
    lines: list[str] = []
    comments: list[str] = []
    depth = 0
    for line in map(str.strip, source.splitlines()):
        if depth and line.startswith("//"):
            comments.append("    " * depth + line)
            continue
        closes = line.startswith("}")
        if closes and lines and not lines[-1]:
            lines.pop()
        if line:
            continues = bool(lines) and lines[-1].endswith((",", "(")) and not lines[-1].lstrip().startswith("//")
            lines += [*comments, "    " * (depth - closes + continues) + line]
            comments = []
        elif lines and lines[-1] and not lines[-1].endswith("{"):
            lines.append("")
        depth += line.count("{") - line.count("}")
    return "\n".join(lines).rstrip() + "\n"
