"""The GPU test suites, on the libraries that the bundle brings."""

import os
import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

# Of single kernels, and of engines on the tiny checkpoints in the other two folders of data.
SUITES = {
    "kernels": ["tests/compiler"],
    "vectors": [
        f"tests/engine/test_{name}.py"
        for name in ("exactness", "references", "block_drafts", "eagle3_variants")
    ],
    "families": ["tests/engine/test_layer_kinds.py", "tests/engine/test_references.py"],
}


def check(results, root, suites, chosen, log):
    """`chosen` is an expression for pytest's -k."""
    report = root / f"{results.engine}.xml"
    environment = os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MLCSPEC_TEST_HOME": os.environ["MLCSPEC_HOME"],
        "MLCSPEC_TEST_DEVICES": results.engine,
        "MLCSPEC_REQUIRE_DEVICES": "1",
    }
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-m", "gpu", "-k", chosen]
    command += [
        "-p",
        "xdist.plugin",
        "-n",
        str(max(1, os.cpu_count() * 3 // 4)),
        "--dist=worksteal",
    ]
    command += ["--continue-on-collection-errors", f"--junitxml={report}", *suites]
    with log.open("a") as file:
        subprocess.run(command, cwd=root, env=environment, stdout=file, stderr=subprocess.STDOUT)
    counts = Counter(passed=0, failed=0)
    for case in ElementTree.parse(report).iter("testcase"):
        faults = [child for child in case if child.tag in ("failure", "error")]
        counts["failed" if faults else "passed" if case.find("skipped") is None else "skipped"] += 1
        if faults and counts["failed"] <= 8:
            message = " ".join(faults[0].get("message", "").split())
            results.add("failures", case.get("name"), message[:160])
    for outcome, count in counts.items():
        results.add("exactness", f"Tests {outcome}", count)
    assert counts["passed"], f"No test passed. See {log}."
