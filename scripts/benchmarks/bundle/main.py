"""Check that mlcspec is exact on this machine's GPU, and time it beside llama.cpp."""

import argparse
import ctypes
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bundle import blocks, exactness, kernel_times, llama_bench, speed
from bundle.jobs import Job
from bundle.random_model import write_model
from bundle.results import LLAMA_CPP, SECTIONS, Results, read, table
from bundle.shapes import SHAPES

ROOT = Path(__file__).parents[1]
BUILT = json.loads((ROOT / "settings.json").read_text())
LLAMA_PROGRAMS = ROOT / "llama.cpp" / "bin"
MODELS, GGUF = (ROOT / "models" / "target", ROOT / "models" / "head"), ROOT / "model.gguf"


def parse_options():
    def names(allowed):
        def parse(text):
            if unknown := set(chosen := text.split(",")) - {*allowed}:
                raise argparse.ArgumentTypeError(f"this bundle has no {min(unknown)}")
            return chosen

        return {"type": parse, "default": allowed, "metavar": ",".join(allowed)}

    def numbers(text):
        return tuple(map(int, text.split(",")))

    parser = argparse.ArgumentParser("run", description=__doc__)
    add, engines = parser.add_argument, BUILT["devices"] + [LLAMA_CPP] * LLAMA_PROGRAMS.exists()
    sections = [name for name in SECTIONS if name != "exactness" or BUILT["tested"]]
    add("--sections", **names(sections))
    add("--devices", **names(engines), help="Those after the first only decode, in one context.")
    for name in ("contexts", "rows", "requests", "guesses"):
        add(f"--{name}", type=numbers, metavar="N,...")
    add("-k", default="", metavar="EXPRESSION", help="Which tests to run, as in pytest.")
    add("--no-self-check", action="store_true", help="Time the fast paths even if they are wrong.")
    add("--limit", type=float, default=150, metavar="SECONDS", help="For each stage of an engine.")
    add("--earlier", type=Path, metavar="JSON", help="Show its results for engines not run now.")
    add("--output", type=Path, default=Path("results"), metavar="FOLDER")
    return parser.parse_args()


def main():
    options, start = parse_options(), time.perf_counter()
    earlier = json.loads(options.earlier.read_text()) if options.earlier else []
    (output := options.output.resolve()).mkdir(parents=True, exist_ok=True)
    (lines := output / "results.jsonl").unlink(missing_ok=True)
    find_drivers()
    if {*options.sections} - {"exactness", "blocks"}:
        time_engines(options, lines)
    for device in BUILT["devices"][:1] if "blocks" in options.sections else ():
        if device in options.devices:
            arguments = SHAPES[BUILT["shape"]], ROOT / "blocks"
            Job(Results(lines, device), "blocks", blocks.measure, *arguments).finish(options.limit)
    for device in BUILT["tested"] if "exactness" in options.sections else ():
        if device in options.devices:
            arguments = ROOT, BUILT["suites"], options.k, output / "tests.log"
            Job(Results(lines, device), "exactness", exactness.check, *arguments).finish(
                options.limit
            )

    results = read(lines)
    failed = any(result["section"] == "failures" for result in results)
    results += [result for result in earlier if result["engine"] not in options.devices]
    heading = f"{BUILT['shape']} at 4 bits, random weights, in {time.perf_counter() - start:.0f} s"
    summary = f"{heading}\n{table(results, options.devices)}"
    (output / "results.json").write_text(json.dumps(results, indent=1))
    (output / "results.txt").write_text(f"{summary}\n\n{kernel_times.listing(results)}\n")
    print(f"\n{kernel_times.listing(results, most=9)}\n\n{summary}")
    return failed


def time_engines(options, lines):
    """They start side by side, which is slow and needs little of the card. Then they take turns."""
    sizes = {name: vars(options)[name] for name in ("contexts", "rows", "requests", "guesses")}
    shape = replace(SHAPES[BUILT["shape"]], **{k: v for k, v in sizes.items() if v})
    ours = [name for name in options.devices if name != LLAMA_CPP]
    jobs = []
    with ThreadPoolExecutor() as pool:
        if LLAMA_CPP in options.devices:
            gguf = pool.submit(llama_bench.write_gguf, shape.target, GGUF)
        list(pool.map(write_model, (shape.target, shape.head), MODELS if ours else ()))
        for device in ours:
            sections = [name for name in options.sections if name != "kernels" or device == "cuda"]
            sized = shape
            if device != ours[0]:
                sections, sized = (
                    ["decode"],
                    replace(shape, contexts=shape.contexts[:1], requests=(1,)),
                )
            arguments = sized, sections, MODELS, not options.no_self_check
            jobs.append(
                Job(Results(lines, device), "timing", speed.measure, *arguments, waits=True)
            )
        if LLAMA_CPP in options.devices:
            with (results := Results(lines, LLAMA_CPP)).attempting("writing its model"):
                gguf.result()
                arguments = shape, options.sections, GGUF, LLAMA_PROGRAMS
                jobs.insert(1, Job(results, "timing", llama_bench.measure, *arguments, waits=True))
    deadline = time.perf_counter() + options.limit
    for job in jobs:
        job.await_start(deadline)
    for job in jobs:
        job.finish(options.limit)


def find_drivers():
    """A container often has the drivers, but neither loaders nor the files that name drivers."""
    searched = [os.environ.get("LD_LIBRARY_PATH"), str(ROOT / "loaders")]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, searched))
    with suppress(OSError):
        ctypes.CDLL(opencl := "libnvidia-opencl.so.1")
        (vendors := ROOT / "vendors").mkdir()
        (vendors / "nvidia.icd").write_text(f"{opencl}\n")
        os.environ.setdefault("OCL_ICD_VENDORS", str(vendors))
    for variable, file in (
        ("VK_DRIVER_FILES", "vulkan/icd.d/nvidia_icd.json"),
        ("__EGL_VENDOR_LIBRARY_FILENAMES", "glvnd/egl_vendor.d/10_nvidia.json"),
    ):
        if (path := Path("/usr/local/nvidia/share", file)).exists():
            os.environ.setdefault(variable, str(path))


if __name__ == "__main__":
    sys.exit(main())
