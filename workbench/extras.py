"""How to install an optional part.

The commands name the packages themselves, so they work wherever this project was installed from.
"""

# CUDA's headers, for kernels written by hand. CUDA 12 has those of crt/ in the wheel of nvcc.
_HEADERS_13 = (
    "cuda-pathfinder>=1.3",
    "nvidia-cuda-runtime>=13,<14",
    "nvidia-cuda-cccl>=13,<14",
    "nvidia-cuda-crt>=13,<14",
)
_HEADERS_12 = (
    "cuda-pathfinder>=1.3",
    "nvidia-cuda-runtime-cu12>=12.4",
    "nvidia-cuda-cccl-cu12>=12.4",
    "nvidia-cuda-nvcc-cu12>=12.4",
)
# The extras of pyproject.toml that an error may ask for. A test checks that the two lists agree.
PACKAGES = {
    "nvrtc": ("cuda-bindings>=13,<14", "nvidia-cuda-nvrtc>=13,<14", *_HEADERS_13),
    "nvrtc12": ("cuda-bindings>=12.8,<13", "nvidia-cuda-nvrtc-cu12>=12.4", *_HEADERS_12),
    "cuda13": ("cupy-cuda13x[ctk]>=14", "cuda-bindings>=13,<14", *_HEADERS_13),
    "cuda12": ("cupy-cuda12x[ctk]>=14", "cuda-bindings>=12.8,<13", *_HEADERS_12),
    "isl": ("islpy>=2025.2",),
    "dask": ("distributed>=2024.8",),
    "lab": ("jupyterlab>=4.2",),
}


def how_to_install(extra: str) -> str:
    """An error's "Fix:" text, with the pip command for an extra. Its double quotes work in every shell."""
    packages = " ".join(f'"{package}"' for package in PACKAGES[extra])
    return f"add the extra [{extra}] with `pip install {packages}`"


def version_of(distribution: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def installed_cupy() -> str:
    """CuPy's distribution, whose name tells its CUDA version, and its release. Empty if there is none."""
    names = ("cupy-cuda13x", "cupy-cuda12x", "cupy-cuda11x", "cupy")
    return ", ".join(f"{name} {version}" for name in names if (version := version_of(name)))
