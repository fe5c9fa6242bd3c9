"""Use an install that has no extras, from outside the checkout. `check-wheel` runs this."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import workbench as wb
from workbench.kernels import saxpy


def command(*words):
    return subprocess.run(["workbench", *words], capture_output=True, text=True)


def refusal(function):
    try:
        function()
    except wb.SetupError as error:
        return str(error)
    raise AssertionError("it ran without its extra")


assert Path(wb.__file__).is_relative_to(sys.prefix), wb.__file__
assert not [name for name in ("cuda", "cupy", "islpy", "distributed", "jupyterlab") if find_spec(name)]

x = np.arange(1003, dtype=np.float32)
np.testing.assert_array_equal(saxpy(2.0, x, x), 3 * x)
result = wb.tune(saxpy, 2.0, x, x, trials=4, seed=0, storage="saxpy.log")
kernel = result.best
kernel.check(2.0, x, x)
assert kernel.profile().time_ms > 0  # the cost model's constants came along
assert all(Path(path).is_file() for path in kernel.export("exported"))
assert result.plot().axes
assert "__global__" in wb.explore(saxpy, 2.0, x, x).kernel.source

assert "[nvrtc]" in refusal(kernel.compile)
assert "[isl]" in refusal(lambda: saxpy.schedule(2.0, x, x).remap("{ [i] -> [-i] }"))
assert "[lab]" in command("lab", "course").stderr
lessons = [{path.name for path in Path(folder).glob("*.ipynb")} for folder in ("course", sys.argv[1])]
assert lessons[0] == lessons[1] != set(), lessons
for words in (["doctor"], ["tune", "softmax", "64x100", "--trials", "3"]):
    run = command(*words)
    assert run.returncode == 0, run.stdout + run.stderr
print(f"The base install works on Python {sys.version.split()[0]}.")
