"""Where a measurement came from."""

import os
import platform
import re
import shutil
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from workbench import cuda
from workbench.runtime import devices, load_cupy, resolve_target


def card_label():
    """The GPU's name, fit for a file name."""
    return re.sub("[^a-z0-9]+", "-", resolve_target("cuda").name.lower().removeprefix("nvidia ")).strip("-")


def commit():
    """WORKBENCH_COMMIT names it where the tree was copied without its history."""
    found = os.environ.get("WORKBENCH_COMMIT")
    if not found and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty"]
        found = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout
    return (found or "unknown").strip()


def provenance():
    return {
        "card": resolve_target("cuda").name,
        "date": datetime.now(UTC).date().isoformat(),
        "commit": commit(),
        "driver": devices.find_gpu().driver_version,
        "nvrtc": ".".join(map(str, cuda.nvrtc_version())),
        "cupy": getattr(load_cupy(), "__version__", "unknown"),
        "numpy": np.__version__,
        "python": platform.python_version(),
    }
