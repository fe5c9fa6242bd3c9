"""`workbench lab`: the course in a folder of the learner's own, open in JupyterLab."""

import filecmp
import os
import shutil
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

import workbench
from workbench.errors import SetupError
from workbench.extras import how_to_install

# Only these are copied, which leaves out the files that running a lesson creates in a checkout.
_COURSE_FILES = ("[0-9][0-9]_*.ipynb", "*.md", "solutions/[0-9]*", "recorded/[!.]*")


def course_folder() -> Path:
    """Where the lessons are: inside the package in a wheel, and beside it in a checkout."""
    package = Path(workbench.__file__).parent
    return (package if (package / "notebooks").is_dir() else package.parent) / "notebooks"


def copy_course(course: Path, folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy the files that the folder lacks. Returns those, and the ones that are there but differ."""
    copied, differing = [], []
    folder.mkdir(parents=True, exist_ok=True)
    for source in sorted(path for pattern in _COURSE_FILES for path in course.glob(pattern)):
        name = source.relative_to(course)
        copy = folder / name
        if not os.path.lexists(copy):
            copy.parent.mkdir(parents=True, exist_ok=True)
            # Copy and then rename, as a half-written file would later be taken for the learner's edit.
            shutil.copyfile(source, copy.with_name(f".{copy.name}.draft")).rename(copy)
            copied.append(name)
        elif not (copy.is_file() and filecmp.cmp(source, copy, shallow=False)):
            differing.append(name)
    return copied, differing


def run(options: Namespace) -> int:
    folder = options.folder.expanduser().absolute()
    copied, differing = copy_course(course_folder(), folder)
    print(f"The course is in {folder}" + (f" ({len(copied)} files copied)." if copied else "."), flush=True)
    if differing:
        names = ", ".join(map(str, differing))
        print(f"Kept your own {names}. Delete or rename a file to get a fresh copy.", flush=True)
    if options.copy_only:
        return 0
    if find_spec("jupyterlab") is None:
        fix = f"{how_to_install('lab')}, or open that folder in any notebook editor"
        raise SetupError("open", "JupyterLab", "it is not installed", fix)
    from jupyterlab.labapp import LabApp

    LabApp.launch_instance([*jupyter_options(folder), *options.jupyter])
    return 0


def jupyter_options(folder: Path) -> list[str]:
    """The options for JupyterLab. Its address and token keep their defaults: localhost, and random."""
    options = [f"--ServerApp.root_dir={folder}"]
    lessons = sorted(path.name for path in course_folder().glob(_COURSE_FILES[0]))
    if lessons and not (folder / ".ipynb_checkpoints").exists():  # Jupyter has opened nothing here yet
        options.append(f"--LabApp.default_url=/lab/tree/{quote(lessons[0])}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.append("--allow-root")  # as in a container, where there is no other user
    return options
