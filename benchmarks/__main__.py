"""Builds the networks, checks weldnn against a float32 reference, and times it beside its peers.

It needs a GPU, PyTorch and JAX. Cases are groups (networks, transformers, precisions, operators)
or NAME:BATCH[:PRECISION].
"""

import argparse
import datetime
import json
import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks import ours, report
from benchmarks.cases import GROUPS, Case
from benchmarks.peer import Peer, relative_error
from weldnn.runtime.gpu import Gpu


def measure_peers(cases, folder):
    operators = [case for case in cases if case.is_operator]
    shares = [[case] for case in cases if not case.is_operator] + [operators[i::3] for i in range(3)]
    peers = [Peer("torch_peer", share, folder) for share in shares if share]
    batched = [case for case in cases if case.batch > 1 and case.precision == "fp16" and not case.is_operator]
    peers += [Peer("xla_peer", [case], folder) for case in batched]
    for peer in peers:
        peer.wait_until_prepared()
    rows = {str(case): {} for case in cases}
    for peer in peers:
        for case, figures in peer.measure().items():
            print(report.peer_line(case, figures), flush=True)
            rows[case] |= figures
    for peer in peers:
        peer.dismiss()
    for peer in peers:
        peer.wait_until_gone()
    return rows


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(GROUPS))
    parser.add_argument(
        "--output", type=Path, default=Path("build/benchmarks"), help="folder for figures, table and chart"
    )
    parser.add_argument("--add", action="store_true", help="keep the other cases of the folder's results")
    arguments = parser.parse_args()
    try:
        cases = [case for text in arguments.cases for case in GROUPS.get(text) or [Case.parse(text)]]
    except ValueError as error:
        parser.error(f"not a case: {error}")
    arguments.output.mkdir(parents=True, exist_ok=True)
    setting = {"gpu": Gpu.get(0).name, "date": str(datetime.date.today())}
    results = {"setting": setting | {name: version(name) for name in ("triton", "torch", "jax")}, "cases": {}}
    stored, right = arguments.output / "results.json", 0
    if arguments.add and stored.exists():
        earlier = json.loads(stored.read_text())
        if earlier["setting"] | {"date": setting["date"]} != results["setting"]:
            parser.error(f"{stored} is of another GPU or other versions: {earlier['setting']}")
        results["cases"] = earlier["cases"]
    with tempfile.TemporaryDirectory() as folder:
        peers = measure_peers(cases, Path(folder))
        os.environ["WELDNN_CACHE_DIR"] = f"{folder}/cache"  # So that the tuning times include compiling.
        for case in cases:
            if "torch_error" not in (row := peers[str(case)]):
                print(f"{case}: PyTorch failed, so there is no reference", flush=True)
                continue
            figures, outputs = ours.measure(case)
            with np.load(Path(folder, f"{case}.npz")) as references:
                row |= figures | {"error": relative_error(outputs, references.values())}
            # As near to the reference as PyTorch is at the same precision, give or take a factor of two.
            row["right"] = row["repeats"] and row["error"] <= 2 * row["torch_error"] + 2e-5
            results["cases"][str(case)] = row
            print(report.line(case, row), flush=True)
            right += row["right"]
            stored.write_text(json.dumps(results, indent=1) + "\n")
    assert "torch" not in sys.modules
    report.write(results, arguments.output)
    sys.exit(0 if right == len(cases) else "some results are wrong or missing")


if __name__ == "__main__":
    main()
