"""What each saved lesson must have. nbval runs them, and compares their outputs."""

import ast
import re
from configparser import ConfigParser
from functools import partial

import pytest

import workbench as wb
from tests.course.lessons import FOLDER, LESSONS, case_of, cells, nbformat, prose, run_cell
from workbench.cli.lab import copy_course

each_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.stem)
each_lesson_that_runs = pytest.mark.parametrize("lesson", [case_of(lesson, lesson) for lesson in LESSONS])


def outputs(lesson):
    return [output for cell in cells(lesson) for output in cell.outputs]


def test_the_list_of_lessons_has_them_all():
    listed = re.findall(r"\]\((\w+\.ipynb)\)", (FOLDER / "README.md").read_text("utf-8"))
    assert list(dict.fromkeys(listed)) == [lesson.name for lesson in LESSONS]
    assert len(LESSONS) == 21


@each_lesson
def test_it_was_saved_from_one_clean_run_and_is_small(lesson):
    counts = [cell.execution_count for cell in cells(lesson)]
    assert counts == list(range(1, len(counts) + 1))
    assert not [
        output
        for output in outputs(lesson)
        if output.output_type == "error" or output.get("name") == "stderr"
    ]
    assert lesson.stat().st_size < 150_000


@each_lesson
def test_it_has_a_picture_that_a_code_host_shows(lesson):
    assert any({"image/svg+xml", "image/png"} & set(output.get("data", ())) for output in outputs(lesson))


@each_lesson_that_runs
def test_its_widget_opens_on_a_kernel_and_every_knob_changes_it(lesson, monkeypatch):
    """A widget shows its errors in place, where nbval does not look."""
    monkeypatch.setattr(wb, "tune", lambda *args, **options: None)
    monkeypatch.chdir(FOLDER)
    namespace = {}
    for cell in cells(lesson):
        if "wb.explore(" in cell.source:
            *definitions, call = cell.source.splitlines()
            exec("\n".join(definitions), namespace)
            break
        if cell.source.startswith("%%cuda"):
            run_cell(cell.source, namespace)
            continue
        for statement in ast.parse(cell.source).body:
            if isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.Assign):
                exec(ast.unparse(statement), namespace)
    explorer = eval(call, namespace)
    try:
        assert explorer.error is None, explorer.error
        first = code_of(explorer.kernel)
        for name in list(explorer.controls):
            control, sources = explorer.controls[name], {first}
            start = control.value
            for value in choices(control):
                control.value = value
                sources.add(code_of(explorer.kernel))
            control.value = start
            assert len(sources) > 1, f"{name} changes nothing"
    finally:
        explorer.close()


def code_of(kernel):
    """Hand-written CUDA keeps its text, and takes the knobs through its launch and its defines."""
    return kernel.source, *(repr(getattr(kernel, name, None)) for name in ("grid", "block", "defines"))


def choices(control):
    return getattr(control, "_options_values", (False, True))


@each_lesson_that_runs
def test_a_gpu_changes_no_saved_value(lesson, fake_gpu, monkeypatch, tmp_path):
    """Only the widgets follow the machine, and their saved text has no figure in it."""
    if ".remap(" in lesson.read_text("utf-8"):
        pytest.importorskip("islpy")
    copy_course(FOLDER, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(wb, "explore", lambda *args, **options: None)
    masks = ConfigParser()
    masks.read(FOLDER / "sanitize.cfg", "utf-8")
    without_times = partial(re.sub, masks["times"]["regex"], "")
    namespace = {}
    for cell in cells(lesson):
        value = run_cell(cell.source, namespace)
        if value is not None and "image/png" not in (saved := cell.outputs[-1].data):
            shown = str(value) if isinstance(value, Exception) else repr(value)
            assert without_times(shown) == without_times(saved["text/plain"])


@pytest.mark.parametrize("page", [*LESSONS, *FOLDER.rglob("*.md")], ids=lambda page: page.name)
def test_links_stay_inside_the_course(page):
    text = prose(page) if page.suffix == ".ipynb" else page.read_text("utf-8")
    for link in re.findall(r"\]\(([^)]+)\)", re.sub(r"```.*?```", "", text, flags=re.DOTALL)):
        target = (page.parent / link).resolve()
        assert target.exists() and target.is_relative_to(FOLDER.resolve()), link


def test_the_first_lesson_ends_with_a_vectorised_and_verified_kernel():
    shown = {cell.source.split("(")[0]: str(cell.outputs) for cell in cells(LESSONS[0])}
    assert re.search("float[24]", shown["result.best"])
    assert "No faults" in shown["result.best.check"]


def glossary():
    """The number of the lesson that teaches each term."""
    rows = re.findall(r"^\| (.+?) \|.*\[(\d+)\]", (FOLDER / "glossary.md").read_text("utf-8"), re.MULTILINE)
    return {term.strip('`"').lower(): int(number) for term, number in rows}


def test_the_glossary_is_in_order_and_is_handed_out(tmp_path):
    assert list(glossary()) == sorted(glossary()) != []
    copy_course(FOLDER, tmp_path)
    assert (tmp_path / "glossary.md").is_file()


@each_lesson
def test_each_term_that_it_defines_is_in_the_glossary(lesson):
    """Bold words in numbered lists are the widget's controls."""
    text = re.sub(r"^\d\. .*(\n   .*)*", "", prose(lesson), flags=re.MULTILINE)
    bold = {word.lower() for word in re.findall(r"\*\*([a-zA-Z][a-zA-Z -]*)\*\*", text)}
    buttons = {"loops", "python", "pin", "default schedule", "split"}
    terms = {word for word in bold - buttons if len(word.split()) <= 2}
    assert {
        term
        for term in terms
        if not {term, term.removesuffix("s"), term.removesuffix("es")} & set(glossary())
    } == set()


def test_the_first_lesson_explains_each_word_before_it_shows_it():
    in_the_widget = "bottleneck, warp, sector, occupancy, wave, latency, register, NVRTC, bank conflict"
    explained = ""
    for cell in nbformat.read(LESSONS[0], as_version=4).cells:
        if cell.cell_type == "markdown":
            explained += " ".join(re.findall(r"\*\*.+?\*\*|^\| .+? \|", cell.source, re.MULTILINE)).lower()
            continue
        shown = cell.source + "".join(output.get("data", {}).get("text/plain", "") for output in cell.outputs)
        shown += f" {in_the_widget}" if "wb.explore(" in cell.source else ""
        for word in ["knob", "launch", "race", *in_the_widget.split(", ")]:
            assert not re.search(rf"\b{word}", shown) or word.lower() in explained, word
