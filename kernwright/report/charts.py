"""The page's charts, each as the address of an SVG image that holds all of its own data."""

import base64
import contextlib
import io
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from kernwright.algorithms.knobs import DRIVER_CHOICE
from kernwright.algorithms.variants import ALGORITHM
from kernwright.report.explanation import Explanation
from kernwright.report.survey import Summary
from kernwright.report.wording import NOT_MEASURED, printable, rate_text
from kernwright.store.entries import StoredCeilings

_TUNED, _QUIET, _FAILED, _INK = "#1f6fb4", "#9aa5b1", "#c8402f", "#24303c"
_LOCAL_SIZE, _VECTOR_WIDTH = "local_size", "vector_width"
_MOST_CELLS = 12
_SLOWEST_SHADE = 4.0

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "kernwright",
    # Knobs and operators are named by users, and a dollar sign in a name is no formula.
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _QUIET,
    "legend.frameon": False,
}


def limits_chart(summaries: Sequence[Summary], ceilings: StoredCeilings | None) -> str:
    """A roofline, and beside it the bandwidth, which also has a place for operators that compute nothing."""
    operators = sorted({summary.problem.problem["operator"] for summary in summaries})
    looks = zip(itertools.cycle(mpl.color_sequences["tab10"]), itertools.cycle("osD^vPX"))
    with _styled():
        figure = Figure((10.5, 4.2), layout="constrained")
        roofline, bandwidth = figure.subplots(1, 2)
        dots = []
        for name, (color, marker) in zip(operators, looks, strict=False):
            own = [each for each in summaries if each.problem.problem["operator"] == name and each.bandwidth]
            look: Any = {"color": color, "marker": marker, "linestyle": "", "alpha": 0.85, "markersize": 5}
            dots += bandwidth.plot([each.problem.bytes_moved for each in own], [each.bandwidth for each in own], **look)
            busy = [each for each in own if each.flops]
            roofline.plot([each.flops / each.bandwidth for each in busy], [each.flops for each in busy], **look)
        _roofs(roofline, bandwidth, summaries, ceilings)
        figure.legend(dots, map(printable, operators), loc="outside lower center", ncols=6)
        return _address(figure)


def _roofs(roofline: Axes, bandwidth: Axes, summaries: Sequence[Summary], ceilings: StoredCeilings | None) -> None:
    intensities = [each.flops / each.bandwidth for each in summaries if each.flops and each.bandwidth]
    peak = copy = NOT_MEASURED
    if ceilings:
        ridge = ceilings.flops / ceilings.bandwidth
        span = np.array([min([ridge / 8, *intensities]) / 2, ridge, max([ridge * 2, *intensities]) * 2])
        roofline.plot(span, np.minimum(span * ceilings.bandwidth, ceilings.flops), color=_INK, zorder=1.8)
        bandwidth.axhline(ceilings.bandwidth, color=_INK, zorder=1.8)
        peak, copy = rate_text(ceilings.flops, "FLOP"), rate_text(ceilings.bandwidth, "B")
    if not intensities:
        roofline.text(0.6, 0.3, "No operator here counts arithmetic.", ha="center", transform=roofline.transAxes)
    roofline.set(title=f"Roofline (peak: {peak})", xlabel="operations per byte")
    bandwidth.set(title=f"Bandwidth (a large copy: {copy})", xlabel="bytes read and written")
    if intensities or ceilings:
        _logarithmic(roofline, "x", "{x:g}")
        _logarithmic(roofline, "y", EngFormatter("FLOP/s"))
    else:
        roofline.set(xticks=[], yticks=[])
    if any(each.bandwidth for each in summaries):
        _logarithmic(bandwidth, "x", EngFormatter("B"))
        _logarithmic(bandwidth, "y", EngFormatter("B/s"))


def search_chart(explanation: Explanation) -> str | None:
    """The heat map and the search's progress. None where no trial was timed."""
    if not explanation.rivals:
        return None
    with _styled():
        figure = Figure((10.5, 3.2))
        figure.subplots_adjust(left=0.08, right=0.99, top=0.9, bottom=0.15, wspace=0.25)
        heat, progress = figure.subplots(1, 2)
        _heat_map(heat, explanation)
        _progress(progress, explanation)
        return _address(figure)


def heat_knobs(explanation: Explanation) -> tuple[str, str]:
    """The rows' knob and the columns'. Where a kernel lacks the usual two, those that mattered most stand in."""
    present = dict.fromkeys(knob for config, _ in explanation.rivals for knob in config)
    ranked = dict.fromkeys([*(effect.knob for effect in explanation.effects), *present])
    others = (knob for knob in ranked if knob not in (ALGORITHM, _LOCAL_SIZE, _VECTOR_WIDTH))
    rows, columns = (knob if knob in present else next(others, "") for knob in (_LOCAL_SIZE, _VECTOR_WIDTH))
    return rows, columns


def _heat_map(axes: Axes, explanation: Explanation) -> None:
    knobs = heat_knobs(explanation)
    fastest_first = sorted(explanation.rivals, key=lambda own: own[1])
    best: dict[tuple[str, ...], float] = {}
    for config, seconds in fastest_first:
        best.setdefault(tuple(_label(knob, config.get(knob, "")) for knob in knobs), seconds / fastest_first[0][1])
    rows, columns = (sorted([*dict.fromkeys(side)][:_MOST_CELLS], key=_natural) for side in zip(*best, strict=True))
    cells = np.array([[best.get((row, column), np.nan) for column in columns] for row in rows])
    axes.pcolormesh(cells, cmap="Blues_r", norm=LogNorm(1, _SLOWEST_SHADE * 1.3), edgecolors="white", linewidth=1)
    for (row, column), ratio in np.ndenumerate(cells):
        text = "·" if np.isnan(ratio) else f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color="white" if ratio < 2 else _INK)
    axes.set_xticks(np.arange(len(columns)) + 0.5, columns)
    axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
    axes.set(
        title="Heat map: each cell's best time, over the best of all",
        ylabel=printable(knobs[0]),
        xlabel=printable(knobs[1]),
    )
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _label(knob: str, value: Any) -> str:
    return "driver's" if (knob, value) == (_LOCAL_SIZE, DRIVER_CHOICE) else printable(value)[:24]


def _natural(label: str) -> tuple[int, str]:
    return int(label) if label.isdecimal() else -1, label


def _progress(axes: Axes, explanation: Explanation) -> None:
    times = np.array([trial.seconds or np.nan for trial in explanation.trials])
    numbers, failed = np.arange(1, len(times) + 1), np.isnan(times)
    axes.plot(numbers, times, ".", color=_QUIET, label="trial")
    axes.step(numbers, np.fmin.accumulate(times), where="post", color=_TUNED, label="best so far")
    if explanation.summary and (default := explanation.summary.record.default_seconds):
        axes.axhline(default, color=_INK, linestyle="--", linewidth=0.8, label="default")
    if failed.any():
        edge = axes.get_xaxis_transform()
        axes.plot(numbers[failed], np.full(failed.sum(), 0.97), "x", color=_FAILED, transform=edge, label="failed")
    axes.set(title="Search progress", xlabel="trial")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _logarithmic(axes, "y", EngFormatter("s"))
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=4, handlelength=1.2, columnspacing=0.8)


def _logarithmic(axes: Axes, name: str, formatter: str | Callable[..., str]) -> None:
    axis = getattr(axes, f"{name}axis")
    axes.set(**{f"{name}scale": "log"})
    low, high = axis.get_view_interval()
    sparse = LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5))
    axis.set_major_locator(sparse if high > 6 * low else MaxNLocator(4))
    axis.set_major_formatter(formatter)
    axis.set_minor_formatter(NullFormatter())
    axes.grid(axis=name, color="#e8ecf0")  # type: ignore[arg-type]


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _address(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
