import sys
from types import SimpleNamespace

import pytest

from workbench.cli import main


@pytest.fixture
def workbench(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and gives its `.status`, `.out` and `.err`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as ending:
            status = ending.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
