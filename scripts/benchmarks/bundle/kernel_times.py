"""The time of each CUDA kernel. PyTorch's profiler sees all of a process's, in graphs too."""

import json
import os
from collections import Counter
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from bundle.results import MILLISECONDS

IDLE = "(idle)"
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")


@cache
def load_profiler():
    os.environ["TEARDOWN_CUPTI"] = "0"  # graphs do not survive its being started again
    from torch import profiler

    return profiler


class KernelTimes:
    def __enter__(self):
        profiler = load_profiler()
        self._profile = profiler.profile(activities=[profiler.ProfilerActivity.CUDA])
        self._profile.start()

    def __exit__(self, *exception):
        self._profile.stop()

    def bracket(self, rounds, turn):
        """As the action of `Bench.run_rounds`."""
        if turn == 0:
            self.__enter__()
        elif turn == rounds:
            self.__exit__()

    def report(self, results, case, rounds):
        with TemporaryDirectory() as folder:
            self._profile.export_chrome_trace(trace := f"{folder}/trace.json")
            kernels = by_kernel(json.loads(Path(trace).read_text())["traceEvents"], rounds)
        assert kernels, "The profiler saw no kernel."
        total = sum(kernel["us"] for kernel in kernels) / 1e3
        results.add("kernels", case, total, MILLISECONDS, kernels=kernels)


def by_kernel(events, rounds):
    """A round's launches and microseconds, for each kernel and grid. The dearest is first.

    Kernels may overlap, and one that starts early waits for the last. So each is charged only
    the time by which it ends after those before it. Gaps are charged to IDLE.
    """
    events = sorted((e for e in events if e.get("cat") in _ON_DEVICE), key=lambda e: e["ts"])
    times, launches, end = Counter(), Counter(), events[0]["ts"] if events else 0
    for event in events:
        start, stop = max(event["ts"], end), max(event["ts"] + event["dur"], end)
        name = " ".join([event["name"], "x".join(map(str, event["args"].get("grid", ())))]).strip()
        times.update({IDLE: start - end, name: stop - start})
        launches[name], end = launches[name] + 1, stop
    return [
        {"name": name, "launches": launches[name] / rounds, "us": microseconds / rounds}
        for name, microseconds in times.most_common()
    ]


def listing(results, most=None):
    lines = []
    for result in (result for result in results if result["section"] == "kernels"):
        lines.append(f"Kernels of {result['measure']}: {result['value']:.2f} ms under the profiler")
        for kernel in result["kernels"][:most]:
            each = f"{kernel['us'] / (kernel['launches'] or 1):.1f}"
            lines.append(
                f"{kernel['us']:8.0f} us ={kernel['launches']:5.3g} x{each:>7} {kernel['name']}"
            )
    return "\n".join(lines)
