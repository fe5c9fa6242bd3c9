"""Runs a script in a process of its own, forked from one that has loaded the slow libraries.

The package itself is not among them, so each script imports it afresh.
"""

import gc
import multiprocessing
import os
import runpy
import sys

# Those that are not installed are passed over.
LIBRARIES = (
    "ml_dtypes sympy pandas optuna sklearn.ensemble sklearn.gaussian_process ipywidgets matplotlib.figure"
)
LIBRARIES += " torch._dynamo"


def run_script(script, environment):
    """Run it as `python script` would, in its own folder. It gives the exit code and all that it printed."""
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    multiprocessing.set_forkserver_preload(LIBRARIES.split())
    log = script.with_suffix(".log")
    process = context.Process(target=_run, args=(script, log, os.environ | environment))
    process.start()
    process.join()
    return process.exitcode, log.read_text("utf-8")


def _run(script, log, environment):
    gc.freeze()  # or each full collection would scan the libraries
    os.environ.update(environment)
    os.chdir(script.parent)
    sys.path.insert(0, str(script.parent))
    sys.argv = [str(script)]
    sys.stdout = sys.stderr = log.open("w", buffering=1, encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")
