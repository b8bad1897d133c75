"""`weldnn run` with a slow network on a stream of 30 frames a second: do delay and memory stay flat?

usage: python -m benchmarks.live [--seconds 300] [--server rtsp|mjpeg|ts] [--device cpu]

The server is on loopback, and is down for three seconds halfway. RTSP needs mediamtx. A frame shows its number, which
the network reads, so a delay is from the frame's making to its record's arrival through a pipe. The exit status is 1 if
the last fifth's median delay is 1.5 times the second's or its memory 10 MB more, or if a file is not whole.
"""

import argparse
import json
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import av
import numpy as np
import onnx

from tests.formats.onnx.models import parse
from tests.jobs.servers import BITS, RATE, HttpServer, RtspServer

PARTS, DOWN = 5, 3


def slow_network(layers):
    """Class n scores high if stripe n is white. The convolutions only take time, and add next to nothing."""
    steps = " ".join(f"h{n + 1} = Conv<pads = [1,1,1,1]>(r{n}, w)  r{n + 1} = Relu(h{n + 1})" for n in range(layers))
    model = parse(
        f"""g (float[1,3,48,128] x) => (float[1,{BITS}] y) <int64[3] from = {{1, 4, 4}}, int64[3] to = {{2, 5, 128}},
            int64[3] axes = {{1, 2, 3}}, int64[3] by = {{1, 1, 8}}, float half = {{0.5}}> {{
        r0 = Conv(x, first)  {steps}  idle = ReduceMean(r{layers})
        stripes = Slice(x, from, to, axes, by)  sum = Add(stripes, idle)  flat = Flatten(sum)
        centred = Sub(flat, half)  y = Sigmoid(centred) }}"""
    )
    for name, shape, scale in ("first", (64, 3, 1, 1), 1e-3), ("w", (64, 64, 3, 3), 0.05):
        weights = np.random.default_rng(0).normal(size=shape) * scale
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights.astype(np.float32), name))
    return model


def watch(server, process, seconds):
    """For each record: when it came, its delay, the command's resident bytes, and the frames dropped so far."""

    def meddle():
        time.sleep(seconds / 2)
        server.stop()
        time.sleep(DOWN)
        server.start()
        time.sleep(seconds / 2 - DOWN)
        process.send_signal(signal.SIGINT)

    rows = []
    for line in process.stdout:
        now, record = time.time(), json.loads(line)
        if not rows:
            threading.Thread(target=meddle, daemon=True).start()
        number = sum(1 << one["class"] for one in record["classes"] if one["score"] > 0.5)
        resident = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
        rows.append((now, now - server.began - number / RATE, resident, record["dropped"]))
    return np.array(rows) - (rows[0][0], 0, 0, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--server", choices=["rtsp", "mjpeg", "ts"], default="rtsp")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int, default=12, help="more make the network slower")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, (RtspServer if given.server == "rtsp" else HttpServer)() as server:
        model, results = Path(name, "slow.onnx"), Path(name, "results.jsonl")
        onnx.save(slow_network(given.layers), model)
        url = server.url() if given.server == "rtsp" else server.url(given.server)
        words = f"run {model} {url} -d {given.device} --top {BITS} --json --results {results} -o {name}".split()
        line, environment = [sys.executable, "-m", "weldnn", *words], os.environ | {"no_proxy": "127.0.0.1"}
        with subprocess.Popen(line, stdout=subprocess.PIPE, env=environment) as process:
            rows = watch(server, process, given.seconds)
        with av.open(str(next(Path(name).glob("*.mp4")))) as video:
            counts = len(rows), len(results.read_text().splitlines()), sum(1 for _ in video.decode(video=0))
    print("| Seconds | Records | Dropped so far | Median delay, ms | 99th percentile, ms | Memory, MB |")
    figures, length = [], given.seconds / PARTS
    for start in np.arange(PARTS) * length:
        part = rows[(start <= rows[:, 0]) & (rows[:, 0] < start + length)]
        median, high, memory = *np.percentile(1e3 * part[:, 1], [50, 99]), part[:, 2].max() / 1e6
        figures.append((median, memory))
        cells = f"{len(part)} | {part[-1, 3]:.0f} | {median:.0f} | {high:.0f} | {memory:.1f}"
        print(f"| {start:.0f} to {start + length:.0f} | {cells} |")
    print(f"longest gap {np.diff(rows[:, 0]).max():.1f} s; records printed, saved and drawn: {counts}")
    flat = figures[-1][0] < 1.5 * figures[1][0] and figures[-1][1] < figures[1][1] + 10
    sys.exit(0 if flat and len(set(counts)) == 1 and not process.returncode else 1)


if __name__ == "__main__":
    main()
