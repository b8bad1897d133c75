"""The benchmark's tables and chart. `python -m benchmarks.report FOLDER` writes them again from its results.json."""

import json
import statistics
import sys
from operator import methodcaller
from pathlib import Path

from benchmarks.cases import GROUPS, Case

BYTES_PER_SECOND, FLOPS = 3.05e12, 800e12
"""An H100's measured limits: a plain copy, and a large half-precision matrix product."""

PEERS = "torch_graph", "torch_compile", "xla"


_ERRORS = {"fp32": 2e-5, "tf32": 2e-3, "fp16": 2e-3, "bf16": 2e-2, "int8": 0.1, "fp8": 0.2}
"""The bounds where PyTorch has no error to go by."""


def speed_up(row, key="seconds"):
    """None without a peer's time, or weldnn's."""
    times = [row[peer] for peer in PEERS if peer in row]
    return min(times) / row[key] if times and key in row else None


def share_of_limit(row):
    """The time that the arithmetic, or moving the inputs, weights and outputs once, must take, over the time taken."""
    if "flops" in row and "seconds" in row:
        return max(row["flops"] / FLOPS, row["least_traffic"] / BYTES_PER_SECOND) / row["seconds"]
    return None


def is_right(case, row):
    """As near to the reference as PyTorch is at the same precision, give or take a factor of two."""
    bound = 2 * row["torch_error"] + 2e-5 if "torch_error" in row else _ERRORS[case.precision]
    return row["repeats"] and row["error"] <= bound


def peer_line(case, row):
    return f"{case}: " + ", ".join(f"{peer} {row[peer] * 1e6:.0f} us" for peer in PEERS if peer in row)


def line(case, row, saved):
    """`saved` is the case's earlier row."""
    parts = []
    for title, key in ("tuned", "seconds"), ("untuned", "untuned"):
        if key in row:
            notes = [f"{gain:.2f}x"] if (gain := speed_up(row, key)) else [f"{case.batch / row[key]:,.0f}/s"]
            notes += [f"{row[key] / saved[key] - 1:+.0%} on the saved time"] if key in saved else []
            parts.append(f"{title} {row[key] * 1e6:.0f} us ({', '.join(notes)})")
    verdict = "right" if row["right"] else "WRONG" if row["repeats"] else "CHANGING"
    return f"{case}: {', '.join(parts)}; {row['launches']} launches; {verdict} ({row['error']:.1e})"


def headline(results):
    """The geometric mean of the speed-ups over the fp16 networks, tuned and untuned."""
    rows, parts = [results["cases"].get(str(case), {}) for case in GROUPS["networks"]], []
    for title, key in ("tuned", "seconds"), ("untuned", "untuned"):
        if gains := list(filter(None, (speed_up(row, key) for row in rows))):
            count = f"all {len(rows)}" if len(gains) == len(rows) else f"{len(gains)} of the {len(rows)}"
            parts.append(f"**{statistics.geometric_mean(gains):.2f}× {title}**, over {count} cases")
    return f"The geometric mean of the speed-ups is {', and '.join(parts)}." if parts else ""


def _shown(figure, form):
    return lambda row: "" if (value := figure(row)) is None else form.format(value)


def _time(key, scale=1e3, digits=3):
    return lambda row: f"{row[key] * scale:.{digits}f}" if key in row else ""


def _table(rows, columns):
    """Without the columns that are empty."""
    columns = {title: column for title, column in columns.items() if any(map(column, rows.values()))}
    lines = [["Case", *columns], ["---", *["--:"] * len(columns)]]
    lines += [[title, *(column(row) for column in columns.values())] for title, row in rows.items()]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _groups(results):
    networks, eight_bits, precisions, operators = {}, {}, {}, {}
    order = dict.fromkeys([*(str(case) for group in GROUPS.values() for case in group), *results["cases"]])
    for case in (Case.parse(text) for text in order if text in results["cases"]):
        row, title = results["cases"][str(case)], f"{case.name}, batch {case.batch}"
        if case.is_operator:
            operators[case.name.replace("_", " ")] = row
        elif not case.has_peers:
            half = results["cases"].get(str(case._replace(precision="fp16")), {})
            rates = {"rate": case.batch / row["seconds"]} if "seconds" in row else {}
            rates |= {"gain": half["seconds"] / row["seconds"]} if rates and "seconds" in half else {}
            eight_bits[f"{title}, {case.precision}"] = row | rates
        elif case.precision == "fp16":
            networks[title] = row
        else:
            precisions[f"{title}, {case.precision}"] = row
    return networks, eight_bits, precisions, operators


def tables(results):
    networks, eight_bits, precisions, operators = _groups(results)
    gain = {"Speed-up": _shown(speed_up, "{:.2f}×")}
    untuned = {"Untuned": _shown(lambda row: speed_up(row, "untuned"), "{:.2f}×")}
    limit = {"Share of limit": _shown(share_of_limit, "{:.0%}")}
    times = {"weldnn": _time("seconds"), "PyTorch graph": _time("torch_graph"), "torch.compile": _time("torch_compile")}
    costs = {
        "Untuned, ms": _time("untuned"),
        "Host to host, ms": _time("host_to_host"),
        "Launches": lambda row: str(row["launches"]),
        "Arena, MB": _time("arena", 1e-6, 0),
        "Weights, MB": _time("weights", 1e-6, 0),
        "Tuning, s": _time("tuning", 1, 0),
        "Error": lambda row: f"{row['error']:.1e}",
        "PyTorch's error": _shown(lambda row: row.get("torch_error"), "{:.1e}"),
    }
    text = (
        "# Benchmark results\n\nWritten by `python -m benchmarks`; [the method](../speed.md) explains the columns.\n\n"
    )
    text += ", ".join(f"{key}: {value}" for key, value in results["setting"].items()) + ".\n"
    if missing := [str(case) for group in GROUPS.values() for case in group if str(case) not in results["cases"]]:
        text += f"\nNot measured: {', '.join(missing)}.\n"
    if networks:
        text += "\n## Networks in fp16\n\nGPU time in milliseconds. The speed-up is over the best peer.\n\n"
        text += _table(networks, times | {"XLA": _time("xla")} | gain | untuned | limit)
        text += f"\n{headline(results)}\n\n![Speed-up over the best peer](chart.svg)\n"
    if eight_bits:
        rates = {"Pictures a second": ("rate", "{:,.0f}"), "Speed-up over fp16": ("gain", "{:.2f}×")}
        text += "\n## Eight bits\n\nGPU time in milliseconds. `resnet50_uint8` takes uint8 pictures.\n\n"
        text += _table(
            eight_bits, times | {title: _shown(methodcaller("get", k), f) for title, (k, f) in rates.items()}
        )
    if precisions:
        text += "\n## fp32 and tf32\n\nGPU time in milliseconds.\n\n" + _table(precisions, times | gain)
    if whole := networks | eight_bits | precisions:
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
    if networks := {title: row for title, row in _groups(results)[0].items() if speed_up(row)}:
        chart(networks, folder / "chart.svg")


if __name__ == "__main__":
    write(json.loads(Path(sys.argv[1], "results.json").read_text()), Path(sys.argv[1]))
