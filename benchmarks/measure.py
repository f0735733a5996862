"""Times whole processes side by side, and samples their private memory (Linux only)."""

from __future__ import annotations

import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import onnx_gpt2_tools
from onnx_gpt2_tools.runtime.process import NO_TELEMETRY

os.environ.update(NO_TELEMETRY)  # for the peers too
# pip has compiled the peers. Under PYTHONDONTWRITEBYTECODE, a checkout would be compiled anew in every run.
compileall.compile_dir(Path(onnx_gpt2_tools.__file__).parent, quiet=1)

TOOL = [sys.executable, "-m", "onnx_gpt2_tools"]
Command = Sequence[object]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    megabytes: float  # peak RssAnon, summed over the process and its children
    stdout: str


def python(code: str, *arguments: object) -> Command:
    return [sys.executable, "-c", code, *arguments]


def _private_kilobytes(pid: int) -> int:
    try:
        status = Path(f"/proc/{pid}/status").read_text().splitlines()
        children = [
            child for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()
        ]
    except OSError:  # it has just ended
        return 0
    own = sum(int(line.split()[1]) for line in status if line.startswith("RssAnon:"))
    return own + sum(_private_kilobytes(int(child)) for child in children)


def _peak_kilobytes(process: subprocess.Popen) -> int:
    peak = 0
    while process.returncode is None:
        peak = max(peak, _private_kilobytes(process.pid))
        time.sleep(0.025)
    return peak


def measure(command: Command, statuses: Container[int] = (0,)) -> Measurement:
    """It must end with one of these `statuses`."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=out, stderr=err)
        with ThreadPoolExecutor(1) as sampler:
            peak = sampler.submit(_peak_kilobytes, process)
            process.wait()
            seconds = time.perf_counter() - start
        out.seek(0)
        err.seek(0)
        if process.returncode not in statuses:
            sys.exit(f"{command} failed:\n{err.read()[-2000:]}")
        return Measurement(seconds, peak.result() * 1024 / 1e6, out.read())


def side_by_side(
    commands: Mapping[str, Callable[[Path], Command]],
    rounds: int = 3,
    statuses: Mapping[str, Container[int]] | None = None,
) -> dict[str, Measurement]:
    """Run the commands in turn, each given an empty folder, and print their fastest times as ratios to the first's.

    `statuses` has, by their labels, the right exit statuses of the commands that are to fail.
    """
    runs: dict[str, list[Measurement]] = {label: [] for label in commands}
    for _ in range(rounds):
        for label, command in commands.items():
            with tempfile.TemporaryDirectory() as folder:
                runs[label].append(measure(command(Path(folder)), (statuses or {}).get(label, (0,))))
    results = {
        label: Measurement(min(run.seconds for run in own), max(run.megabytes for run in own), own[-1].stdout)
        for label, own in runs.items()
    }
    peer = next(iter(results.values()))
    print("| command | seconds | ratio | private MB |\n| --- | ---: | ---: | ---: |")
    for label, result in results.items():
        print(f"| {label} | {result.seconds:.2f} | {result.seconds / peer.seconds:.2f} | {result.megabytes:,.0f} |")
    return results
