"""`workbench lab`."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from workbench.cli import lab
from workbench.cli.options import JUPYTER_FLAGS, parse

ROOT = Path(__file__).parents[2]


@pytest.fixture
def course(tmp_path, monkeypatch):
    folder = tmp_path / "shipped"
    for name in ("01_a.ipynb", "02_b.ipynb", "solutions/01.py", ".ipynb_checkpoints/01_a.ipynb"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("shipped")
    monkeypatch.setattr(lab, "course_folder", lambda: folder)
    return folder


def files(folder):
    return {p.relative_to(folder).as_posix(): p.read_text() for p in Path(folder).rglob("*") if p.is_file()}


def test_the_course_is_copied_and_a_learners_work_is_kept(workbench, course):
    assert "3 files copied" in workbench("lab", "--copy-only").out
    Path("workbench-course/01_a.ipynb").write_text("mine")
    Path("workbench-course/notes.txt").write_text("mine")
    Path("workbench-course/02_b.ipynb").unlink()

    assert "Kept your own 01_a.ipynb." in workbench("lab", "--copy-only").out
    assert files("workbench-course") == {
        "01_a.ipynb": "mine",
        "notes.txt": "mine",
        "02_b.ipynb": "shipped",
        "solutions/01.py": "shipped",
    }


def test_a_read_only_course_gives_copies_that_can_be_edited(workbench, course):
    (course / "01_a.ipynb").chmod(0o444)
    workbench("lab", "--copy-only", "my course")
    assert Path("my course/01_a.ipynb").stat().st_mode & 0o200


def test_the_course_can_be_opened_where_it_lies(workbench, course):
    before = files(course)
    assert workbench("lab", course, "--copy-only").out == f"The course is in {course}.\n"
    assert files(course) == before


def test_a_file_in_the_folders_place_is_a_short_error(workbench, course):
    Path("taken").write_text("mine")
    run = workbench("lab", "taken", "--copy-only")
    assert (run.status, run.err.count("\n"), Path("taken").read_text()) == (1, 1, "mine")


def test_without_jupyterlab_the_course_is_copied_and_the_extra_is_named(workbench, course, monkeypatch):
    monkeypatch.setattr(lab, "find_spec", lambda name: None)
    run = workbench("lab")
    assert run.status == 1
    assert "extra [lab]" in run.err
    assert len(files("workbench-course")) == 3


def test_the_first_lesson_opens_until_the_learner_has_begun(course):
    first = "--LabApp.default_url=/lab/tree/01_a.ipynb"
    assert first not in lab.jupyter_options(course)
    assert first in lab.jupyter_options(course / "new")


@pytest.mark.parametrize(
    ("words", "folder", "jupyter"),
    [
        ("--port 8890", "workbench-course", "--port 8890"),
        ("--no-browser mine", "mine", "--no-browser"),
        ("mine --no-browser", "mine", "--no-browser"),
        ("--port 8890 mine -y", "mine", "--port 8890 -y"),
        ("--port=8890 mine", "mine", "--port=8890"),
        ("-y --copy-only mine --ServerApp.base_url /a", "mine", "-y --ServerApp.base_url /a"),
    ],
)
def test_options_stand_on_either_side_of_the_folder(words, folder, jupyter):
    options = parse(["lab", *words.split()])
    assert (options.folder, options.jupyter) == (Path(folder), jupyter.split())


def test_every_option_of_jupyterlab_that_takes_no_value_is_known():
    assert set(pytest.importorskip("jupyterlab.labapp").LabApp().flags) <= JUPYTER_FLAGS


def test_a_second_folder_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(["lab", "one", "--no-browser", "two"])
    assert "two" in capsys.readouterr().err


def test_a_new_folder_gets_clean_lessons_and_nothing_that_was_left_beside_them(workbench, course):
    workbench("lab", "--copy-only")
    Path("workbench-course/01_a.ipynb").write_text("solved")
    (course / "exported").mkdir()
    for name in ("exported/cosine.cu", "Untitled.ipynb"):
        (course / name).write_text("left over")
    workbench("lab", "--copy-only", "new")
    assert files("new") == dict.fromkeys(["01_a.ipynb", "02_b.ipynb", "solutions/01.py"], "shipped")


def test_make_lab_opens_a_copy_that_git_ignores():
    recipe = (ROOT / "Makefile").read_text("utf-8").partition("\nlab:")[2].splitlines()[1]
    folder = parse(recipe.removesuffix("$(ARGS)").split()[1:]).folder
    assert f"{folder}/" in (ROOT / ".gitignore").read_text("utf-8").split()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_jupyterlab_serves_the_course_on_localhost_behind_a_token(tmp_path):
    pytest.importorskip("jupyterlab")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    homes = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("RUNTIME", "CONFIG", "DATA")}
    command = [
        sys.executable,
        "-m",
        "workbench",
        "lab",
        tmp_path / "my course",
        "--no-browser",
        f"--port={port}",
    ]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | homes) as server:
        try:
            record, deadline = tmp_path / f"RUNTIME/jpserver-{server.pid}.json", time.monotonic() + 120
            while not (record.exists() and record.read_text().endswith("}") and is_listening(port)):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            found, fetch = json.loads(record.read_text()), build_opener(ProxyHandler({})).open
            assert found["hostname"] == "localhost" and len(found["token"]) >= 32
            with fetch(f"{found['url']}api/contents?token={found['token']}", timeout=60) as reply:
                names = {entry["name"] for entry in json.load(reply)["content"]}
            assert names >= {path.name for path in (ROOT / "notebooks").glob("*.ipynb")} != set()
            with pytest.raises(HTTPError, match="403"):
                fetch(f"{found['url']}api/contents", timeout=60)
        finally:
            server.terminate()
