"""An attention problem as its kernels see it."""

from dataclasses import dataclass, replace

from kernwright.codegen.access import Offset, Point
from kernwright.codegen.index import Index
from kernwright.codegen.view import Axis, View, Views
from kernwright.core.dtypes import BOOL
from kernwright.core.problem import OUTPUT, Problem


@dataclass(frozen=True)
class Form:
    """The axes are n (batch), g (head of k and v), h (head of q among those that share g), i (query), j (key),
    d (depth of q and k) and e (column of v and of the output).

    A row is one query of one head. The heads that share keys are neighbouring rows, so a tile reads keys once for all.
    """

    views: Views
    scale: float
    causal: bool

    @staticmethod
    def of(problem: Problem) -> "Form":
        (_, heads, queries, _), (_, kv_heads, keys, _) = (problem.inputs[name].shape for name in "qk")
        specs = {**problem.inputs, OUTPUT: problem.output}
        axes = {"q": "nhid", "k": "ngjd", "v": "ngje", "mask": "nhij", OUTPUT: "nhie"}
        views = {name: View.of(name, spec, axes[name]) for name, spec in specs.items()}
        if "mask" in views:
            views["mask"] = views["mask"].broadcast()
        if problem.params["causal"] and queries < keys:
            for name in "kv":
                seen = Axis(queries, specs[name].strides[2])
                views[name] = replace(views[name], axes={**views[name].axes, "j": seen})
        views = {name: view.split("h", g=kv_heads, h=heads // kv_heads) for name, view in views.items()}
        return Form(views, problem.params["scale"], problem.params["causal"])

    @property
    def batches(self) -> dict[str, int]:
        return {axis: self.views["k"].extents[axis] for axis in "ng"}

    @property
    def sharing(self) -> int:
        """The heads of q for each head of k and v."""
        return self.views["q"].extents["h"]

    @property
    def rows(self) -> int:
        return self.views["q"].extents["i"] * self.sharing

    @property
    def keys(self) -> int:
        """Those that `causal` hides from every query are left out."""
        return self.views["k"].extents["j"]

    @property
    def depth(self) -> int:
        return self.views["q"].extents["d"]

    @property
    def columns(self) -> int:
        return self.views["v"].extents["e"]

    @property
    def adds_mask(self) -> bool:
        return "mask" in self.views and self.views["mask"].dtype != BOOL

    @property
    def hides_keys(self) -> bool:
        """Whether some keys must not matter to some rows, even if they hold a NaN or an infinity."""
        return self.causal or ("mask" in self.views and not self.adds_mask)

    def query(self, row: Offset) -> Index:
        return Index.of(row) // self.sharing

    def point(self, row: Offset, **more: Offset) -> Point:
        """A row's coordinates. Past the last row the query overflows, which its bounds test finds."""
        return {"i": self.query(row), "h": Index.of(row) % self.sharing, **more}

    def points(self, rows: list[Offset], keys: list[Offset]) -> list[Point]:
        return [self.point(row, j=key) for row in rows for key in keys]
