"""Writes results/*/tables.md and the README's chart from the saved benchmark results.

Usage: python tools/figures.py
"""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from kernwright.bench.results import Results, summary
from kernwright.core.units import duration_text

ROOT = Path(__file__).parents[1]
SUITES = ("memory", "unseen", "norms", "chains", "gemm", "conv", "attention", "networks")


def label(case):
    return case.config_id if "batch" in case.config_id.rpartition("_")[2] else case.config_id.rpartition("_")[0]


def ratio_text(name, ratio):
    return "" if ratio is None else f"{ratio:.0%}" if name == "copy" else f"{ratio:.2f}"


def table(results):
    names = list(dict.fromkeys(name for case in results.cases for name in case.seconds if name != "tuned"))
    names = [name for name in names if name != "copy" or results.suite not in ("gemm", "conv", "attention")]
    rows = [["Case", "Time", *("Share of copy" if name == "copy" else f"vs {name}" for name in names)]]
    rows.append(["---", *["--:"] * (len(names) + 1)])
    for case in results.cases:
        ratios = (ratio_text(name, case.ratio(name)) + " (wrong)" * (name in case.wrong) for name in names)
        note = "" if case.origin == "tuned" else f" ({case.origin})"
        rows.append([f"`{label(case)}`{note}", duration_text(case.seconds["tuned"]), *ratios])
    for at, title in enumerate(("Geometric mean", "Worst")):
        rows.append([title, "", *(ratio_text(name, summary(results.cases, name)[at]) for name in names)])
    return f"## {results.suite}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def write_tables(folder):
    suites = [Results.load(path) for suite in SUITES if (path := folder / f"{suite}.json").exists()]
    heading = f"# {suites[0].device}\n\nDriver: {suites[0].driver}. Above 1, the tuned kernel is faster. "
    heading += "[The method](../../docs/speed.md) explains the columns.\n"
    (folder / "tables.md").write_text("\n".join([heading, *map(table, suites)]), encoding="utf-8")


def draw_chart(results, path):
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    for axes, dtypes in zip(figure.subplots(1, 2), (["f32"], ["f16", "u8"]), strict=True):
        cases = [case for case in results.cases if any(f"_{dtype}_" in case.config_id for dtype in dtypes)]
        ours = [100 * case.ratio("copy") for case in cases]
        theirs = [share / case.ratio("best peer") for share, case in zip(ours, cases, strict=True)]
        names = [" ".join(label(case).replace("_conv2d", "").replace("_cross_map_n5", "").split("_")) for case in cases]
        axes.barh(names, ours, 0.8, color="#2f6db5", label="Kernwright")
        axes.barh(names, theirs, 0.35, color="#f0a030", label="PyTorch, the better of eager and compiled")
        axes.axvline(100, color="black", linewidth=0.6)
        axes.set(xlabel="% of a plain copy", title=" and ".join(dtypes), ylim=(len(cases) - 0.4, -0.6))
        axes.tick_params(axis="y", labelsize=7, length=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"Memory-bound operators on an {results.device}, through OpenCL")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kernwright"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    for device in sorted((ROOT / "results").iterdir()):
        write_tables(device)
    draw_chart(Results.load(ROOT / "results" / "h100" / "memory.json"), ROOT / "docs" / "memory.svg")
