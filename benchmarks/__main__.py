"""Exports the networks from PyTorch, checks weldnn against a float32 reference, and times it beside its peers.

It needs a GPU and PyTorch, and for the peers JAX. Cases are groups (networks, int8, fp8, precisions, operators) or
NAME:BATCH[:PRECISION]. All are prepared side by side, and then timed one at a time.
"""

import argparse
import datetime
import json
import os
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from benchmarks import report
from benchmarks.cases import GROUPS, Case
from benchmarks.peer import Peer
from benchmarks.services import serving
from weldnn.runtime.gpu import Gpu

PUBLISHED = Path(__file__).parent.parent / "docs/benchmarks/results.json"
OF_PEERS = *report.PEERS, "flops", "torch_error"


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    option = parser.add_argument
    option("cases", nargs="*", default=list(GROUPS))
    option("--output", type=Path, default=Path("build/benchmarks"), help="folder for figures, table and chart")
    option("--add", action="store_true", help="keep the other figures of the folder's results")
    option("--peers", choices=("all", "missing", "none"), default="all", help="which to time; the rest are as saved")
    option("--plans", choices=("both", "tuned", "untuned"), default="both", help="which of weldnn's to time")
    option(
        "--launches",
        action="store_true",
        help="write each launch's time to launches.txt, and the tuner's to trials.txt",
    )
    option("--keep", type=Path, help="folder that keeps exports, references and weldnn's cache for the next run")
    option("--limit", type=float, help="leave out what is not prepared after this many seconds")
    arguments = parser.parse_args()
    try:
        cases = [case for text in arguments.cases for case in GROUPS.get(text) or [Case.parse(text)]]
    except ValueError as error:
        parser.error(f"not a case: {error}")
    return list(dict.fromkeys(cases)), arguments


def start_peers(cases, folder):
    operators = [case for case in cases if case.is_operator]
    shares = [[case] for case in cases if not case.is_operator] + [operators[i::3] for i in range(3)]
    batched = [case for case in cases if case.batch > 1 and case.precision == "fp16" and not case.is_operator]
    peers = [Peer("torch_peer", share, folder) for share in shares if share]
    return peers + [Peer("xla_peer", [case], folder) for case in batched]


def measure(cases, with_peers, arguments):
    """Gives a case and some of its figures at a time, the peers' first."""
    deadline = arguments.limit and time.monotonic() + arguments.limit
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (models := arguments.keep or folder).mkdir(parents=True, exist_ok=True)
        os.environ.update(WELDNN_CACHE_DIR=str(models / "cache"), OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        (launches := arguments.output / "launches.txt").unlink(missing_ok=True)
        settings = {"plans": arguments.plans, "launches": arguments.launches and str(launches)}
        (folder / "settings.json").write_text(json.dumps(settings))
        with serving(folder, models) as services:
            processes = start_peers(with_peers, folder) + [Peer("ours", [case], folder) for case in cases]
            for case in cases:
                if not case.is_operator:
                    services.export(case.name, wait=False)
            for case in cases:
                services.reference(case.name, case.batch, wait=False)
            for process in processes:
                process.wait_until_prepared(deadline)
            services.close()
            for process in processes:
                yield from process.measure().items()
            for process in processes:
                process.dismiss()
            for process in processes:
                process.wait_until_gone()


def main():
    cases, arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    setting = {"gpu": Gpu.get(0).name, "date": str(datetime.date.today())}
    results = {"setting": setting | {name: version(name) for name in ("triton", "torch", "jax")}, "cases": {}}
    stored = arguments.output / "results.json"
    adding = arguments.add and stored.exists()
    saved = json.loads((stored if adding else PUBLISHED).read_text())
    if saved["setting"] | {"date": setting["date"]} != results["setting"]:
        if adding:
            sys.exit(f"{stored} is of another GPU or other versions: {saved['setting']}")
        print(f"The saved figures are left out, since they are of {saved['setting']}", flush=True)
        saved["cases"] = {}
    earlier = {str(case): saved["cases"].get(str(case), {}) for case in cases}
    results["cases"] = dict(saved["cases"]) if adding else {}
    wanted = {"all": cases, "missing": [c for c in cases if "torch_error" not in earlier[str(c)]], "none": []}
    with_peers = [case for case in wanted[arguments.peers] if case.has_peers]
    rows = {text: {key: row[key] for key in row if adding or key in OF_PEERS} for text, row in earlier.items()}
    for case in with_peers:
        rows[str(case)] = {key: value for key, value in rows[str(case)].items() if key not in OF_PEERS}
    right = 0
    for text, figures in measure(cases, with_peers, arguments):
        case, row = Case.parse(text), rows[text]
        row |= figures
        if "error" not in figures:
            print(report.peer_line(case, figures), flush=True)
            continue
        if len(cases) > 1 or with_peers or arguments.keep:  # Only on its own, and from an empty cache, is it telling.
            row.pop("tuning", None)
        row["right"], results["cases"][text] = report.is_right(case, row), row
        print(report.line(case, row, earlier[text]), flush=True)
        right += row["right"]
        stored.write_text(json.dumps(results, indent=1) + "\n")
    print(report.headline(results).replace("*", ""), flush=True)
    report.write(results, arguments.output)
    complete = right == len(cases) and all("torch_error" in rows[str(case)] for case in with_peers)
    sys.exit(0 if complete else "some results are wrong or missing")


if __name__ == "__main__":
    main()
