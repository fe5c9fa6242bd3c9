"""Run every benchmark that needs no GPU, one after another, each beside its peer where that is given.

    python -m tuning.benchmarks.run_all [NAME ...] [--peers FOLDER --peer-python PYTHON] [--spaces FOLDER]

One that fails does not stop the others, but it sets the exit status. Use a machine that is otherwise idle.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
# The script of each benchmark's peer, and the option that takes it.
PEERS = {
    "latency": ("--peer-script", "tvm_latency.py"),
    "simplify": ("--peer-script", "tvm_simplify.py"),
    "simulator": ("--peer", "numba_simulator.py"),
}


def benchmarks():
    """The modules here that can be run, so that a new one needs no entry in a list."""
    others = [path for path in sorted(Path(__file__).parent.glob("*.py")) if path.name != Path(__file__).name]
    return [path.stem for path in others if 'if __name__ == "__main__"' in path.read_text("utf-8")]


def runs_of(name, options):
    """The arguments of each run that the benchmark gets."""
    if name == "search":
        return [["--overhead"], *([[options.spaces.absolute()]] if options.spaces else [])]
    if name in PEERS and options.peers:
        option, script = PEERS[name]
        return [[option, options.peers.absolute() / script, "--peer-python", options.peer_python.absolute()]]
    return [[]]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(benchmarks())} (all)")
    parser.add_argument("--peers", type=Path, help=f"has {', '.join(script for _, script in PEERS.values())}")
    parser.add_argument("--peer-python", type=Path, default=sys.executable, help="has TVM and Numba")
    parser.add_argument("--spaces", type=Path, help="has recorded search spaces, as CSV files")
    options = parser.parse_args()
    if unknown := set(options.names) - set(benchmarks()):
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")

    failed, environment = [], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    for name in options.names or benchmarks():
        for arguments in runs_of(name, options):
            words = ["-m", f"tuning.benchmarks.{name}", *map(str, arguments)]
            print(f"\n## python {' '.join(words)}\n", flush=True)
            start = time.perf_counter()
            if subprocess.run([sys.executable, *words], cwd=ROOT, env=environment).returncode:
                failed.append(name)
            print(f"\n({time.perf_counter() - start:.0f} s)", flush=True)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
