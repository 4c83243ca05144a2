"""One sitting of measurements: its options, its scratch folder, and what has failed in it."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from benchmarks.harness.page import ROOT, publish
from benchmarks.harness.processes import ALL_CORES, Memory, peak_memory, pinned
from fedcvr_ray.distributed.environment import ONE_THREAD

Size = TypeVar("Size")


@dataclass(frozen=True)
class Finished:
    """Every figure of a failed command is NaN, so that no ratio is made from it."""

    seconds: float = math.nan
    memory: Memory = Memory(math.nan, math.nan, math.nan)
    output: str = ""

    @property
    def answer(self) -> Mapping[str, Any]:
        """The last JSON object that the command printed."""
        lines = [line for line in self.output.splitlines() if line.startswith("{")]
        return json.loads(lines[-1]) if lines else defaultdict(lambda: math.nan)


@dataclass
class Bench:
    scratch: Path
    repeats: int
    tiny: bool
    write: bool
    failures: int = 0

    def size(self, full: Size, tiny: Size) -> Size:
        return tiny if self.tiny else full

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def python(
        self,
        *words: object,
        cores: Sequence[int] = ALL_CORES,
        interpreter: Path = Path(sys.executable),
        variables: Mapping[str, str | None] | None = None,
        watch_memory: bool = False,
        status: int = 0,
    ) -> Finished:
        """Times a Python process. A variable given as None is unset."""
        command = [str(word) for word in (interpreter, *words)]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("WANDB_", "RAY_"))}
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # The peers' packages come compiled.
        wanted = inherited | ONE_THREAD | {"PYTHONPATH": str(ROOT)} | dict(variables or {})
        environment = {name: value for name, value in wanted.items() if value is not None}
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            start = time.perf_counter()
            with pinned(cores):
                process = subprocess.Popen(
                    command, cwd=self.scratch, env=environment, stdout=log, stderr=log
                )
            with process:
                memory = peak_memory(process) if watch_memory else Finished.memory
            seconds = time.perf_counter() - start
            log.seek(0)
            output = log.read()
        if process.returncode == status:
            return Finished(seconds, memory, output)
        return self.fail(f"{' '.join(command)[:300]}\n{output[-2000:]}")

    def fail(self, message: str) -> Finished:
        self.failures += 1
        print(f"Failed: {message}", file=sys.stderr)
        return Finished()

    def medians(
        self, measures: Mapping[Any, Callable[[], float]], most_repeats: float = math.inf
    ) -> dict[Any, float]:
        """Takes the measures in turn, so that a slow spell of the machine falls on all of them."""
        samples = defaultdict(list)
        for _ in range(int(min(self.repeats, most_repeats))):
            for name, measure in measures.items():
                samples[name].append(measure())
                print(f"  {name}: {samples[name][-1]:.4g}", file=sys.stderr)
        return {name: float(np.median(values)) for name, values in samples.items()}

    def show(self, name: str, text: str) -> None:
        print(f"\n{text}\n", flush=True)
        if self.write:
            publish(name, text)


def parser_for(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    parser.add_argument("--repeats", type=_count, default=3, help="the most repeats (default: 3)")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--write", action="store_true", help="update docs/performance.md")
    either.add_argument("--tiny", action="store_true", help="only check that it all runs")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("give a whole number, at least 1")
    return int(text)


@contextmanager
def sitting(args: argparse.Namespace) -> Iterator[Bench]:
    # Ray's sockets go below this folder, and a Mac's usual one makes their paths too long.
    short = "/tmp" if Path("/tmp").is_dir() else None
    with tempfile.TemporaryDirectory(dir=short, ignore_cleanup_errors=True) as scratch:
        bench = Bench(Path(scratch), 1 if args.tiny else args.repeats, args.tiny, args.write)
        bench.python("-c", "import fedcvr_ray; fedcvr_ray.run(rounds=1)")  # Compiles, if need be.
        yield bench
    if bench.failures:
        sys.exit(f"{bench.failures} measurement(s) failed, and show as n/a.")
