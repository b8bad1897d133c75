"""The benchmark's tables and chart. `python -m benchmarks.report FOLDER` writes them again from its results.json."""

import json
import statistics
import sys
from pathlib import Path

from benchmarks.cases import GROUPS, Case
from benchmarks.networks import TRANSFORMERS

BYTES_PER_SECOND, FLOPS = 3.05e12, 800e12
"""An H100's measured limits: a plain copy, and a large half-precision matrix product."""

PEERS = "torch_graph", "torch_compile", "xla"


def speed_up(row):
    return min(row[peer] for peer in PEERS if peer in row) / row["seconds"]


def share_of_limit(row):
    """The time that the arithmetic, or moving the inputs, weights and outputs once, must take, over the time taken."""
    return max(row["flops"] / FLOPS, row["least_traffic"] / BYTES_PER_SECOND) / row["seconds"]


def peer_line(case, row):
    return f"{case}: " + ", ".join(f"{peer} {row[peer] * 1e6:.0f} us" for peer in PEERS if peer in row)


def line(case, row):
    times = f"{row['seconds'] * 1e6:.0f} us" + (f", untuned {row['untuned'] * 1e6:.0f}" if "untuned" in row else "")
    verdict = "right" if row["right"] else "WRONG"
    return f"{case}: {speed_up(row):.2f}x, {times}; {verdict} ({row['error']:.1e}, PyTorch {row['torch_error']:.1e})"


def _time(key, scale=1e3, digits=3):
    return lambda row: f"{row[key] * scale:.{digits}f}" if key in row else ""


def _table(rows, columns):
    lines = [["Case", *columns], ["---", *["--:"] * len(columns)]]
    lines += [[title, *(column(row) for column in columns.values())] for title, row in rows.items()]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _groups(results):
    networks, transformers, precisions, operators = {}, {}, {}, {}
    for text, row in results["cases"].items():
        case = Case.parse(text)
        if case.is_operator:
            operators[case.name.replace("_", " ")] = row
        elif case.precision == "fp16":
            (transformers if case.name in TRANSFORMERS else networks)[f"{case.name}, batch {case.batch}"] = row
        else:
            precisions[f"{case.name}, batch {case.batch}, {case.precision}"] = row
    return networks, transformers, precisions, operators


def tables(results):
    networks, transformers, precisions, operators = _groups(results)
    gain = {"Speed-up": lambda row: f"{speed_up(row):.2f}×"}
    limit = {"Share of limit": lambda row: f"{share_of_limit(row):.0%}"}
    times = {"weldnn": _time("seconds"), "PyTorch graph": _time("torch_graph"), "torch.compile": _time("torch_compile")}
    costs = {
        "Untuned, ms": _time("untuned"),
        "Host to host, ms": _time("host_to_host"),
        "Launches": lambda row: str(row["launches"]),
        "Arena, MB": _time("arena", 1e-6, 0),
        "Weights, MB": _time("weights", 1e-6, 0),
        "Tuning, s": _time("tuning", 1, 0),
        "Error": lambda row: f"{row['error']:.1e}",
        "PyTorch's error": lambda row: f"{row['torch_error']:.1e}",
    }
    text = (
        "# Benchmark results\n\nWritten by `python -m benchmarks`; [the method](../speed.md) explains the columns.\n\n"
    )
    text += ", ".join(f"{key}: {value}" for key, value in results["setting"].items()) + ".\n"
    if missing := [str(case) for group in GROUPS.values() for case in group if str(case) not in results["cases"]]:
        text += f"\nNot measured: {', '.join(missing)}.\n"
    if networks:
        mean = statistics.geometric_mean(map(speed_up, networks.values()))
        untuned = statistics.geometric_mean(row["untuned"] / row["seconds"] for row in networks.values())
        text += "\n## Networks in fp16\n\nGPU time in milliseconds. The speed-up is over the best peer.\n\n"
        text += _table(networks, times | {"XLA": _time("xla")} | gain | limit)
        text += f"\nThe geometric mean of the speed-ups is **{mean:.2f}×**. "
        text += f"Untuned plans take {untuned:.2f}× as long as tuned ones.\n"
        text += "\n![Speed-up over the best peer](chart.svg)\n"
    if transformers:
        text += "\n## ViT and ConvNeXt in fp16\n\nGPU time in milliseconds.\n\n"
        text += _table(transformers, times | {"XLA": _time("xla")} | gain | limit)
    if precisions:
        text += "\n## fp32 and tf32\n\nGPU time in milliseconds.\n\n" + _table(precisions, times | gain)
    if whole := networks | transformers | precisions:
        text += "\n## Costs and errors\n\n" + _table(whole, costs)
    if operators:
        text += "\n## Memory-bound operators\n\n16×64×256×256 in fp16. GPU time in milliseconds.\n\n"
        text += _table(operators, times | gain | limit | {"weldnn with channels last": _time("channels_last")})
    return text


def chart(networks, path):
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "weldnn"})
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 0.32 * len(networks) + 1), layout="constrained")
    gains = [speed_up(row) for row in networks.values()]
    bars = axes.barh(list(networks), gains, color=["#2a6fb0" if gain >= 1 else "#c0392b" for gain in gains])
    axes.bar_label(bars, fmt="%.2f×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("speed-up over the best of PyTorch, torch.compile and XLA")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.savefig(path, metadata={"Date": None})


def write(results, folder):
    (folder / "README.md").write_text(tables(results))
    networks, transformers, *_ = _groups(results)
    if networks:
        chart(networks | transformers, folder / "chart.svg")


if __name__ == "__main__":
    write(json.loads(Path(sys.argv[1], "results.json").read_text()), Path(sys.argv[1]))
