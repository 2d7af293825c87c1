"""Compiles one kernel for the host, and prints its library's path. The driver runs this.

Usage: translate.py KERNELS.cu NAME ARCH
"""

import hashlib
import os
import re
import sys

HERE = os.path.dirname(os.path.abspath(__file__))  # pathlib takes longer to import than this to run
# The thread sanitizer's calls, one before each access to memory, are answered by access.cc.
FLAGS = (
    "-std=c++17 -O1 -march=native -shared -fPIC -fno-plt -w -fno-exceptions -ffp-contract=off"
    " -fno-math-errno -fno-strict-aliasing -fwrapv --param=tsan-instrument-func-entry-exit=0"
    " -fsanitize=thread -nostdlib -Wl,--no-undefined"
)
STRING = r'"(?:[^"\\]|\\.)*"'
ASM = re.compile(rf'\basm(?:\s+volatile)?\s*\(\s*((?:{STRING}\s*)+)((?:{STRING}|[^";])*)\);')
OPERAND = re.compile(r'"[=+]?\w"\s*\((.*?)\)\s*(?=[,:]\s*[":]|:?\s*$)', re.S)
SHARED = re.compile(
    r"(extern )?__shared__ (?:(?:alignas|__align__)\((\d+)\) )?([\w ]+) (\w+)\[(\d*)\];"
)


def as_calls(statement):
    """An `asm` statement, as calls of the functions in instructions.h."""
    text = "".join(part[1:-1] for part in re.findall(STRING, statement[1]))
    operands, calls = OPERAND.findall(statement[2]), []
    for instruction in re.sub(r"\\[nt]", " ", text).split(";")[:-1]:
        opcode, *words = re.findall(r"[^\s,\[\]{}]+", instruction)
        arguments = (re.sub(r"%(\d+)", lambda n: operands[int(n[1])], word) for word in words)
        calls.append(f"ptx::{re.sub('[.:]+', '_', opcode)}({', '.join(arguments)});")
    return "{" + " ".join(calls) + "}"


def host_source(source, name):
    """Without the kernel's name, so that equal kernels share a library."""
    preamble = source[: source.index('extern "C" __global__')]
    start = rf'^extern "C" __global__ void (?:__launch_bounds__\((\d+)[^)]*\) )?{name}'
    found = re.search(start + r"\(([^)]*)\) (\{.*?^\})", source, re.M | re.S)
    if not found:
        sys.exit(f"There is no kernel {name}.")
    bound, signature, body = found.groups()
    arrays = []

    def place_shared(declaration):
        dynamic, alignment, kind, array, count = declaration.groups()
        start = "DynamicShared()" if dynamic else f"StaticShared({len(arrays)})"
        if not dynamic:
            size, alignment = f"{count} * sizeof({kind})", alignment or f"alignof({kind})"
            arrays.append(f'{{"{array}", {size}, {alignment}}}, ')
        return f"auto* const {array} = static_cast<{kind}*>(stand_in::{start});"

    body = SHARED.sub(place_shared, body)
    parameters = re.findall(r"\s*([^,]+) (\w+)(?:,|$)", signature)
    listed = (f'{{"{n}", sizeof({kind}), {int("*" in kind)}}}, ' for kind, n in parameters)
    arguments = (f"*({kind}*)given[{index}]" for index, (kind, _) in enumerate(parameters))
    return f"""#include "instructions.h"
{ASM.sub(as_calls, f"{preamble}__attribute__((noipa)) static void body({signature}) {body}")}
UNCHECKED static void run(void* const* given) {{ body({", ".join(arguments)}); }}
static const stand_in::Parameter parameters[] = {{{"".join(listed)}{{}}}};
static const stand_in::SharedArray arrays[] = {{{"".join(arrays)}{{}}}};
extern "C" const stand_in::Kernel kernel{{run, parameters, arrays, {bound or 1024}}};
"""


def main(path, name, arch):
    with open(path) as file:
        source = host_source(file.read(), name)
    folder = os.path.dirname(path)
    stem = f"{folder}/sm_{arch}-{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if not os.path.exists(f"{stem}.so"):
        import subprocess

        partial = f"{stem}-{os.getpid()}"
        command = ["g++", *FLAGS.split(), f"-I{HERE}", f"-D__CUDA_ARCH__={arch}0", "-xc++", "-"]
        libraries = ["-xnone", f"{folder}/../libcuda.so.1", "-lm", "-lc", "-lgcc"]
        if subprocess.run([*command, *libraries, "-o", partial], input=source.encode()).returncode:
            sys.exit(f"{name} does not compile. Does language.h or instructions.h lack something?")
        os.replace(partial, f"{stem}.so")
    print(f"{stem}.so", end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
