"""A disk cache of compiler output, keyed by hash. Processes may share it, and any entry may be deleted."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from uuid import uuid4

FORMAT_VERSION = 1
MAX_BYTES = 256 << 20
_SAVES_BETWEEN_TRIMS = 64  # listing a full folder takes about as long as compiling a kernel
_saves = count()


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    root = Path(os.environ.get("WORKBENCH_CACHE") or user_cache_path("kernel-workbench", appauthor=False))
    return root / f"compiled-v{FORMAT_VERSION}"


def load(key: str, names: Iterable[str]) -> dict[str, bytes] | None:
    """The files of an entry, or None if it is missing or damaged. The archive's checksums show damage."""
    entry = cache_folder() / f"{key}.zip"
    with suppress(OSError):
        os.utime(entry)  # so that it is the last to be dropped
    try:
        with zipfile.ZipFile(entry) as archive:
            return {name: archive.read(f"{key}/{name}") for name in names}
    except Exception:  # zipfile raises errors of many kinds, depending on which byte is wrong
        return None


def save(key: str, files: Mapping[str, bytes]) -> None:
    """Write an entry atomically. If the folder cannot be written, nothing is kept."""
    folder = cache_folder()
    draft = folder / f"{key}.{uuid4().hex}.draft"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                for name, content in files.items():
                    archive.writestr(f"{key}/{name}", content)
            draft.replace(folder / f"{key}.zip")
        finally:
            draft.unlink(missing_ok=True)
        if next(_saves) % _SAVES_BETWEEN_TRIMS == 0:
            _trim(folder)


def _trim(folder: Path) -> None:
    """Delete the least recently used entries until the rest fit in MAX_BYTES."""
    stats = {}
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # another process may be trimming too
            stats[path] = path.stat()
    total = 0
    for path in sorted(stats, key=lambda path: -stats[path].st_mtime):
        total += stats[path].st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
