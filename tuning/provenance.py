"""Where a measurement came from."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
from datetime import UTC, datetime
from importlib import metadata, util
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


def sources():
    """A hash of the code that a measurement can depend on. Unlike the commit, it changes with every edit."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for folder in ("workbench", "tuning", "tests", "notebooks"):
        for path in sorted((root / folder).rglob("*")):
            if path.suffix in (".py", ".json", ".template", ".ipynb"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%MZ")


def provenance():
    return {
        "card": resolve_target("cuda").name,
        "commit": commit(),
        "sources": sources(),
        "driver": devices.find_gpu().driver_version,
        "nvrtc": ".".join(map(str, cuda.nvrtc_version())),
        "cupy": getattr(load_cupy(), "__version__", "unknown"),
        "numpy": np.__version__,
        "torch": metadata.version("torch") if util.find_spec("torch") else None,
        "python": platform.python_version(),
    }
