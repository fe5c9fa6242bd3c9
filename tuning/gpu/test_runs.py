"""The parts that are runs of the tests marked `gpu`. Each has a process, so a fault spoils few tests."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
NO_TESTS = 5  # pytest's exit status
NAMED = {
    "handwritten": (
        "tests/runtime/handwritten",
        "tests/sim/ptx",
        "tests/search/test_cuda.py",
        "tests/search/test_handwritten.py",
    ),
    "export": ("tests/runtime/test_export.py",),
    "streams": ("tests/runtime/test_side_streams.py", "tests/runtime/test_streams.py"),
    "graphs": ("tests/runtime/test_graphs.py", "tests/api/test_torch_op.py"),
}
_TAKEN = [path for paths in NAMED.values() for path in paths]


def cases_of(part):
    """The part "tests" has a case for each folder, without what another part runs."""
    if part in NAMED:
        return lambda small: {path: partial(run_tests, path) for path in NAMED[part]}
    folders = sorted({path.relative_to(ROOT).parts[1] for path in ROOT.glob("tests/*/**/test_*.py")})
    ignored = [f"--ignore={path}" for path in _TAKEN]
    return lambda small: {f"tests/{name}": partial(run_tests, f"tests/{name}", *ignored) for name in folders}


def run_tests(*words):
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.xml"
        options = [
            "-q",
            "-m",
            "gpu",
            "--tb=short",
            "--continue-on-collection-errors",
            f"--junitxml={results}",
        ]
        command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *options, *words]
        finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        tests = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []

    def those(*tags):
        return [test.get("name") for test in tests if any(child.tag in tags for child in test)]

    failed, skipped = those("failure", "error"), those("skipped")
    row = {"passed": len(tests) - len(failed) - len(skipped), "skipped": len(skipped)}
    if finished.returncode in (0, NO_TESTS):
        return row
    print((finished.stdout + finished.stderr)[-6000:], flush=True)
    error = f"{len(failed)} failed" if failed else f"pytest ended with status {finished.returncode}"
    return row | {"error": error, "failed": failed}
