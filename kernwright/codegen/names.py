"""Names for the divisions and remainders inside indices, so that each is written once."""

from collections import Counter
from dataclasses import replace

from kernwright.codegen.index import Index, Variable


class Names:
    """The names of one scope. Printing it declares those that were made since it was last printed."""

    def __init__(self, declaration: str) -> None:
        self._declaration = declaration
        self._known: dict[Variable, Variable] = {}
        self._counts: Counter[str] = Counter()
        self._pending: list[str] = []

    def __call__(self, name: str, index: Index | int) -> Index:
        """The same index, with a variable for each expression in it."""
        index = Index.of(index)
        return Index(tuple((self._variable(name, var), factor) for var, factor in index.terms), index.constant)

    def _variable(self, name: str, var: Variable) -> Variable:
        if var.text.isidentifier():
            return var
        if var not in self._known:
            self._counts[name] += 1
            self._known[var] = replace(var, text=name + str(self._counts[name]) * (self._counts[name] > 1))
            self._pending.append(f"{self._declaration} {self._known[var].text} = {var.text[1:-1]};")
        return self._known[var]

    def __str__(self) -> str:
        pending, self._pending = self._pending, []
        return "".join(f"{line}\n" for line in pending)
