"""Writes every published figure from the saved benchmark results.

Those are results/*/tables.md, the README's chart, and in the README and the manual whatever stands between
`<!-- figures: NAME -->` and `<!-- end -->`. It also says how many cases of each file the present code did not time.

Usage: python tools/figures.py
"""

import json
import re
from dataclasses import replace
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from kernwright.bench.results import Results, summary
from kernwright.core.units import duration_text
from kernwright.store.files import replacing, write_files

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
PAGES = (ROOT / "README.md", *(ROOT / "docs" / f"{name}.md" for name in ("speed", "devices", "device-features")))
SUITES = (
    "memory",
    "unseen",
    "awkward",
    "norms",
    "chains",
    "gemm",
    "conv",
    "attention",
    "integers",
    "narrow",
    "networks",
)
#: A copy is no limit for these.
COMPUTE_BOUND = ("gemm", "conv", "attention", "integers")
BEST = "best peer"
NETWORKS = {
    "mobilenet_v2": "MobileNetV2",
    "efficientnet_b0": "EfficientNet-B0",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "convnext_t": "ConvNeXt-T",
    "vit_b16": "ViT-B/16",
    "bert_base": "BERT-base, 128 tokens",
    "minilm_l6": "MiniLM-L6, 128 tokens",
}


def folders(pattern="*"):
    return sorted(path.parent for path in RESULTS.glob(f"{pattern}/about.json"))


def about(folder):
    return json.loads((folder / "about.json").read_bytes())


def cases(folder, suite, only=""):
    path = RESULTS / folder / f"{suite}.json"
    return [case for case in Results.load(path).cases if only in label(case)] if path.exists() else []


def markdown(headings, rows):
    """A column whose heading starts with > is aligned to the right."""
    rule = ["--:" if heading.startswith(">") else "---" for heading in headings]
    lines = [[heading.lstrip(">") for heading in headings], rule, *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def label(case):
    return case.config_id if "batch" in case.config_id.rpartition("_")[2] else case.config_id.rpartition("_")[0]


def ratio_text(name, ratio):
    return "" if ratio is None else f"{ratio:.0%}" if name == "copy" else f"{ratio:.2f}"


def every_case(results):
    names = list(dict.fromkeys(name for case in results.cases for name in case.seconds if name != "tuned"))
    names = [name for name in names if name != "copy" or results.suite not in COMPUTE_BOUND]
    rows = []
    for case in results.cases:
        ratios = (ratio_text(name, case.ratio(name)) + " (wrong)" * (name in case.wrong) for name in names)
        note = "" if case.origin == "tuned" else f" ({case.origin})"
        rows.append([f"`{label(case)}`{note}", duration_text(case.seconds["tuned"]), *ratios])
    for at, title in enumerate(("Geometric mean", "Worst")):
        rows.append([title, "", *(ratio_text(name, summary(results.cases, name)[at]) for name in names)])
    headings = ["Case", ">Time", *(">Share of copy" if name == "copy" else f">vs {name}" for name in names)]
    return f"## {results.suite}\n\n{markdown(headings, rows)}"


def tables_page(folder):
    suites = [Results.load(path) for suite in SUITES if (path := folder / f"{suite}.json").exists()]
    heading = f"# {suites[0].device}\n\nDriver: {suites[0].driver}. Above 1, the tuned kernel is faster. "
    heading += "[The method](../../docs/speed.md) explains the columns.\n"
    return "\n".join([heading, *map(every_case, suites)])


def peer_name(peer):
    if peer.startswith("torch"):
        return "`torch.compile`" if "compile" in peer else "PyTorch eager"
    return {"numpy": "NumPy (OpenBLAS)", "copy": "a plain copy", "default": "our untuned default"}.get(peer, peer)


def strongest_peers(listed):
    """The peers that were the fastest in some case."""
    *others, last = sorted({peer_name(min(case.peers, key=case.seconds.get)) for case in listed})
    return f"the best of {', '.join(others)} and {last}" if others else last


def summary_table(entries):
    """Each entry is a title, its cases, and what to hold them against. One that has no such figures is left out."""
    rows = []
    for title, listed, name in entries:
        if both := summary(listed, name):
            against = strongest_peers(listed) if name == BEST else peer_name(name)
            rows.append([title, len(listed), against, *(ratio_text(name, ratio) for ratio in both)])
    return markdown(["Suite", ">Cases", "Against", ">Geometric mean", ">Worst"], rows)


def network_cells(case):
    name, dtype, batch = case.config_id.rsplit("_", 2)
    times = duration_text(case.seconds["tuned"]), strongest_peers([case]), f"{case.ratio(BEST):.2f}"
    return [NETWORKS[name], batch.removeprefix("batch"), dtype, *times]


NETWORK_HEADINGS = ["Network", ">Batch", "Type", ">Time", "Strongest peer", ">Ratio"]


def float_networks(folder):
    return [case for case in cases(folder, "networks") if "int8" not in case.config_id]


def gpu_networks():
    runs = {"OpenCL": "h200", "Vulkan": "h200-vulkan", "OpenGL ES": "h200-gles"}
    rows = [[api, *network_cells(case)] for api, folder in runs.items() for case in float_networks(folder)]
    rows += [["Vulkan, tuned", *network_cells(case)] for case in cases("h200-vulkan", "networks-tuned")]
    return markdown(["Back end", *NETWORK_HEADINGS], rows)


def gpu_operators():
    return summary_table(
        [
            *(("H100: `memory`", cases("h100", "memory"), name) for name in (BEST, "copy", "default")),
            ("H100: `gemm`, f32", cases("h100", "gemm", "f32"), BEST),
            ("H100: `conv`, f32", cases("h100", "conv"), BEST),
            *((f"H200: `{suite}`", cases("h200", suite), "copy") for suite in ("unseen", "awkward", "chains")),
            ("H200: `gemm`, f16, 4096³", cases("h200", "gemm"), BEST),
        ]
    )


def norms():
    kinds = {"Layer norm": "layer", "RMS norm": "rms", "Group norm, NCHW": "_nchw", "Group norm, NHWC": "_nhwc"}
    return summary_table((f"H200: {title}", cases("h200", "norms", only), "copy") for title, only in kinds.items())


def quantized():
    operators = [
        ("int8 GEMM, 4096³", cases("h200", "integers"), BEST),
        ("8-bit depthwise, ONNX's rounding", cases("h200", "narrow", "conv2d"), "copy"),
        ("8-bit depthwise, TensorFlow Lite's", cases("h200", "awkward", "_u8_"), "copy"),
        ("One row by 4-bit weights, 8192 to 28672 values", cases("h200", "narrow", "_n28672"), "copy"),
        ("One row by 4-bit weights, 28672 to 8192 values", cases("h200", "narrow", "_n8192"), "copy"),
    ]
    networks = markdown(NETWORK_HEADINGS, map(network_cells, cases("h200", "networks", "int8")))
    return f"{networks}\n{summary_table(operators)}"


def blind_test():
    rows = [
        [f"`{case.config['profile']}`", *map(duration_text, (case.seconds["untuned"], case.seconds["tuned"])), gain]
        for case in cases("h200", "blind")
        for gain in [f"{case.ratio('untuned'):.2f}"]
    ]
    return markdown(["Profile", ">Untuned", ">Tuned", ">Gain"], rows)


def feature_gains():
    vulkan, *others = (
        {(own["feature"], own["case"]): (own["off"]["seconds"], own["on"]["seconds"]) for own in content["cases"]}
        for api in ("vulkan", "opencl", "gles")
        for content in [json.loads((RESULTS / "h200-vulkan" / f"features-{api}.json").read_bytes())]
    )
    rows = []
    for (feature, case), times in vulkan.items():
        pairs = (times, *(own.get((feature, case)) for own in others))
        gains = (f"{pair[0] / pair[1]:.2f}" if pair else "" for pair in pairs)
        rows.append([f"`{feature}`", case, *map(duration_text, times), *gains])
    return markdown(["Feature", "Case", ">Vulkan, off", ">On", ">Gain", ">Gain in OpenCL", ">In OpenGL ES"], rows)


def attention():
    rows = [
        [gpu.upper(), f"`{label(case)}`", duration_text(case.seconds["tuned"]), f"{case.ratio(BEST):.2f}"]
        for gpu in ("h100", "h200")
        for case in cases(gpu, "attention")
    ]
    return markdown(["GPU", "Case", ">Time", ">Ratio"], rows)


def back_ends():
    opencl = {case.config_id: case.seconds["tuned"] for case in cases("h100", "memory")}
    gles = [
        replace(case, seconds={**case.seconds, "OpenCL": opencl[case.config_id]})
        for case in cases("h100-gles", "memory")
    ]
    [gemm] = cases("h200-vulkan", "gemm")
    rate = f"{gemm.flops / gemm.seconds['tuned'] / 1e12:.0f} TFLOP/s"
    return summary_table(
        [
            ("Vulkan, H200: `memory`", cases("h200-vulkan", "memory"), "OpenCL"),
            (f"Vulkan, H200: `gemm`, f16, 4096³, at {rate}", [gemm], "OpenCL"),
            ("OpenGL ES, H100: `memory`, f32", gles, "OpenCL"),
        ]
    )


def cpus():
    sections = []
    for folder in folders("*-pocl"):
        memory = {dtype: cases(folder, "memory", dtype) for dtype in ("f32", "f16")}
        entries = [(f"`memory`, {dtype}", own, name) for dtype, own in memory.items() for name in (BEST, "copy")]
        entries.append(("`gemm`, f32", cases(folder, "gemm", "f32"), BEST))
        # PyTorch alone is no strong peer for small convolutions on a CPU: most of its time goes to waking its threads.
        entries.append(("`conv`", [case for case in cases(folder, "conv") if "onnxruntime" in case.peers], BEST))
        sections.append(f"### {about(folder)['hardware']}\n")
        if networks := cases(folder, "networks"):
            sections.append(markdown(NETWORK_HEADINGS, map(network_cells, networks)))
        if any(listed for _, listed, _ in entries):
            sections.append(summary_table(entries))
    return "\n".join(sections)


def machines():
    rows = [[*about(own).values(), f"[{own.name}](../results/{own.name}/tables.md)"] for own in folders()]
    return markdown(["Hardware", "Software", "Tuning", "Every case"], rows)


def search_quality():
    rows = [
        [f"`{row['config_id'].rpartition('_')[0]}`", f"{row['configs']:,}", max(row["trials"]), f"{worst:.1%}"]
        for row in json.loads((RESULTS / "h100" / "search-quality.json").read_bytes())
        for worst in [min(row["share_of_best"])]
    ]
    return markdown(["Layer", ">Configs", ">Most trials in a run", ">Worst run, as a share of the best"], rows)


def overhead():
    rows = []
    for folder in (own for own in folders() if (own / "overhead.json").exists()):
        operators = json.loads((folder / "overhead.json").read_bytes())
        columns = ([own[f"{way}_us"] for own in operators] for way in ("bare", "prepared", "alternating", "ops"))
        rows.append([folder.name, *(f"{min(column):.1f} to {max(column):.1f}" for column in columns)])
    headings = ["Machine", ">Bare enqueue", ">Prepared kernel", ">With other arrays each call", ">`ops.*` with `out`"]
    return markdown(headings, rows)


def headline():
    def span(listed):
        low, high = (f"{end(case.ratio(BEST) for case in listed):.2f}" for end in (min, max))
        return f"{low if low == high else f'{low} to {high}'} times {strongest_peers(listed)}"

    memory, networks = cases("h100", "memory"), float_networks("h200")
    batched = [case for case in networks if not case.config_id.endswith("batch1") and "mobilenet" not in case.config_id]
    on_cpus = {own.name: float_networks(own) for own in folders("*-pocl")}
    of_copy, of_peer = (ratio_text(name, summary(memory, name)[0]) for name in ("copy", BEST))
    rows = [
        ["Memory-bound operators, H100", f"{of_copy} of a plain copy, and {of_peer} times {strongest_peers(memory)}"],
        ["GEMM at 4096³ in f16, H200", f"{cases('h200', 'gemm')[0].ratio(BEST):.2f} times cuBLAS"],
        ["GEMM at 4096³ in int8, H200", f"{cases('h200', 'integers')[0].ratio(BEST):.2f} times `torch._int_mm`"],
        *(
            [f"MobileNetV2 at batch 64 in {dtype}, H200", span(cases("h200", "networks", f"v2_{dtype}_batch64"))]
            for dtype in ("f32", "f16")
        ),
        ["ResNets, EfficientNet, ConvNeXt and ViT at batch 32 or 64 in f16, H200", span(batched)],
        *(
            [f"{NETWORKS[name]} at batch 1 in f16, H200, Vulkan", span(cases("h200-vulkan", "networks", name))]
            for name in ("mobilenet_v2", "bert_base")
        ),
        *([f"Networks at batch 1 in f32, CPU ({name})", span(listed)] for name, listed in on_cpus.items() if listed),
    ]
    return markdown(["Workload", "Kernwright's speed"], rows)


BLOCKS = {
    block.__name__: block
    for block in (
        headline,
        machines,
        gpu_networks,
        gpu_operators,
        norms,
        quantized,
        blind_test,
        feature_gains,
        attention,
        back_ends,
        cpus,
        search_quality,
        overhead,
    )
}


def filled(page):
    def block(found):
        return f"{found[1]}{BLOCKS[found[2]]()}<!-- end -->"

    return re.sub(r"(<!-- figures: (\w+) -->\n).*?<!-- end -->", block, page.read_text("utf-8"), flags=re.DOTALL)


def pages():
    """What each file should hold."""
    return {page: filled(page) for page in PAGES} | {own / "tables.md": tables_page(own) for own in folders()}


def draw_chart(results, path):
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    for axes, dtypes in zip(figure.subplots(1, 2), (["f32"], ["f16", "u8"]), strict=True):
        shown = [case for case in results.cases if any(f"_{dtype}_" in case.config_id for dtype in dtypes)]
        ours = [100 * case.ratio("copy") for case in shown]
        theirs = [share / case.ratio("best peer") for share, case in zip(ours, shown, strict=True)]
        names = [" ".join(label(case).replace("_conv2d", "").replace("_cross_map_n5", "").split("_")) for case in shown]
        axes.barh(names, ours, 0.8, color="#2f6db5", label="Kernwright")
        axes.barh(names, theirs, 0.35, color="#f0a030", label="PyTorch, the better of eager and compiled")
        axes.axvline(100, color="black", linewidth=0.6)
        axes.set(xlabel="% of a plain copy", title=" and ".join(dtypes), ylim=(len(shown) - 0.4, -0.6))
        axes.tick_params(axis="y", labelsize=7, length=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"Memory-bound operators on an {results.device}, through OpenCL")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kernwright"}):
        figure.savefig(path, format="svg", metadata={"Date": None})


def report_stale():
    for path in sorted(RESULTS.glob("*/*.json")):
        if path.stem.removesuffix("-tuned") in (*SUITES, "blind", "back-ends"):
            results = Results.load(path)
            print(f"{path.relative_to(ROOT)}: other code timed {len(results.stale)} of {len(results.cases)} cases")


def main():
    report_stale()
    write_files(pages())
    with replacing(ROOT / "docs" / "memory.svg") as unfinished:
        draw_chart(Results.load(RESULTS / "h100" / "memory.json"), unfinished)


if __name__ == "__main__":
    main()
