"""A user's template: rendering it, and tracing an error back to its line."""

import os
import re
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
import jinja2.ext
import jinja2.meta
import numpy as np
from jinja2.lexer import Token, TokenStream

from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import InvalidArgumentError, invalid

_LONGEST = 1 << 20
_INLINE = "<template>"
_C_TYPES = {"float16": "half", "float32": "float", "float64": "double", "bool": "uchar"}
_C_TYPES |= {
    f"{u}int{8 << at}": u + name for u in ("", "u") for at, name in enumerate(("char", "short", "int", "long"))
}
_GLSL_TYPES = {"float32": "float", "float64": "double", "int32": "int", "uint32": "uint", "bool": "uint8_t"}

#: The languages, as the keys of a dict of templates, with their names.
LANGUAGES = {"opencl": "OpenCL C", "glsl": "GLSL"}

_TAGS_ONLY = re.compile(r"\s*(\{%((?!%\}).)*%\}\s*|\{#((?!#\}).)*#\}\s*)*")
_LAST_TAG_END = re.compile(r"(?<![-+])(?<!\braw )([%#]\})$")
_NOT_CODE = re.compile(r"//[^\n]*|/\*.*?\*/|__attribute__\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)", re.DOTALL)
_KERNEL = re.compile(r"\b(?:(?:__)?kernel\s+void|void\s+(?:__)?kernel)\s+(\w+)\s*\(")
_MAIN = re.compile(r"\bvoid\s+main\s*\(")
# Compilers write "file:3:14: error", "line 3: error", "file(3): error", "ERROR: 0:3:" or "0:3(14): error".
_COMPILER_LINE = re.compile(r":(\d+):\d+:|\bline (\d+):|\((\d+)\) ?: error|\b(?:0|stdin):(\d+)[:(]")
_MARK = re.compile("\0(\\d+)\0")


def language_of(device: DeviceInfo) -> str:
    return "opencl" if device.api == "opencl" else "glsl"


def templates_of(owner: str, given: Any) -> dict[str, "Template"]:
    """By language, from one template or a dict of them."""
    if not isinstance(given, Mapping):
        template = Template(owner, given)
        return {template.language: template}
    if not given or not given.keys() <= LANGUAGES.keys():
        raise invalid("the keys of template", list(given), "'opencl', 'glsl' or both")
    return {language: Template(owner, own, language) for language, own in given.items()}


class Template:
    """Text, or a file, which may then include its neighbours. Unless told, `main` and no kernel mean GLSL."""

    def __init__(self, owner: str, template: Any, language: str = "") -> None:
        if not isinstance(template, str | os.PathLike):
            raise invalid("template", template, "the kernel's text, or a pathlib.Path")
        self._owner = owner
        self._path = None if isinstance(template, str) else Path(template).absolute()
        self._text = (_read(self._path) if self._path else str(template)).removeprefix("\ufeff")
        if len(self._text) > _LONGEST:
            raise invalid("the length of the template", len(self._text), f"at most {_LONGEST:,} characters")
        code = _NOT_CODE.sub(" ", self._text)
        self.language = language or ("glsl" if _MAIN.search(code) and not _KERNEL.search(code) else "opencl")
        try:
            self._compiled = self._compile()
            #: The names that it reads.
            self.variables = jinja2.meta.find_undeclared_variables(self._compiled.environment.parse(self._text))
        except jinja2.TemplateSyntaxError as error:
            raise InvalidArgumentError(self._pointing_at(error.lineno, str(error.message))) from None

    def render(self, values: Mapping[str, Any]) -> str:
        try:
            return self._compiled.render(values)
        except Exception as error:  # An expression in a template can raise anything.
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == self._compiled.filename]
            known = f"; it can use {', '.join(values)}" if isinstance(error, jinja2.UndefinedError) else ""
            message = f"{type(error).__name__}: {error}{known}"
            raise InvalidArgumentError(self._pointing_at(lines[-1] if lines else None, message)) from None

    def kernel_name(self, source: str) -> str:
        """The one kernel in the source, or among several the one with the operator's name."""
        if self.language == "glsl":
            return re.sub(r"\W", "_", self._owner)
        names = list(dict.fromkeys(_KERNEL.findall(_NOT_CODE.sub(" ", source))))
        if len(names) == 1 or self._owner in names:
            return str(names[0]) if len(names) == 1 else self._owner
        hint = "" if names or self._path or "\n" in source else ". A file must be given as a pathlib.Path"
        found = f"has the kernels {', '.join(names)}" if names else "has no `kernel void NAME(` or `void main(`"
        raise InvalidArgumentError(self._pointing_at(None, f"{found}; expected one, or one named {self._owner}{hint}"))

    def explain(self, log: str, values: Mapping[str, Any]) -> str:
        """Puts before a compiler's log the template's line for its first error. Loops make the two numbers differ."""
        errors = (line for line in log.splitlines() if "error" in line.lower())
        place = next(filter(None, map(_COMPILER_LINE.search, errors)), None)
        origins = self._origins(values)
        number = int(next(filter(None, place.groups()))) if place else 0
        if not 0 < number <= len(origins):
            return log
        return f"{self._pointing_at(origins[number - 1], 'the compiler rejects this')}\n{log}"

    def _origins(self, values: Mapping[str, Any]) -> list[int]:
        """The template's line for each rendered line."""
        try:
            marked = self._compile(_LineMarks).render(values)
        except Exception:  # The marks are text, and a template may compute with its own text.
            return []
        origins, current = [], 1
        for line in marked.split("\n"):
            current = int(first[1]) if (first := _MARK.search(line)) else current
            origins.append(current)
        return origins

    def _compile(self, *extensions: type[jinja2.ext.Extension]) -> jinja2.Template:
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(self._path.parent, "utf-8-sig") if self._path else jinja2.DictLoader({}),
            undefined=jinja2.StrictUndefined,
            extensions=["jinja2.ext.do", "jinja2.ext.loopcontrols", _KeepLineEnds, *extensions],
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        environment.filters["ctype"] = self._type_name
        code = environment.compile(self._text, _INLINE, str(self._path or _INLINE))
        return environment.template_class.from_code(environment, code, environment.make_globals(None))

    def _type_name(self, of: Any) -> str:
        name = np.dtype(getattr(of, "dtype", of)).name
        return _GLSL_TYPES.get(name, f"{name}_t") if self.language == "glsl" else _C_TYPES[name]

    def _pointing_at(self, line: int | None, message: str) -> str:
        where = str(self._path) if self._path else f"the template of {self._owner}"
        if line is None:
            return f"{where}: {message}"
        text = "".join(self._text.splitlines()[line - 1 : line]).strip()
        return f"{where}, line {line}: {message}\n    {text[:200]}"


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8") as file:
            return file.read(_LONGEST + 2)
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidArgumentError(f"the template {path} cannot be read as UTF-8 text: {error}") from None


class _KeepLineEnds(jinja2.ext.Extension):
    """A line of tags alone leaves nothing behind. Any other keeps its end, which a #define or a // comment needs."""

    def preprocess(self, source: str, name: str | None, filename: str | None = None) -> str:
        lines = re.split(r"\r\n?|\n", source)
        return "\n".join(line if _TAGS_ONLY.fullmatch(line) else _LAST_TAG_END.sub(r"+\1", line) for line in lines)


class _LineMarks(jinja2.ext.Extension):
    """Writes its line number before each piece of output."""

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        own = stream.name == _INLINE
        for token in stream:
            if own and token.type == "data":
                lines = enumerate(token.value.split("\n"), token.lineno)
                text = "\n".join(f"\0{number}\0{line}" if line.strip() else line for number, line in lines)
                yield Token(token.lineno, "data", text)
                continue
            if own and token.type == "variable_begin":
                yield Token(token.lineno, "data", f"\0{token.lineno}\0")
            yield token
