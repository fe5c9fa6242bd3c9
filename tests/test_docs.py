"""The manual's examples run, and its links lead somewhere."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.scripts import run_script

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block that needs a GPU or a cluster, or is only a fragment, is fenced as `py`, and is not run.
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
ANY_BLOCK = re.compile(r"^```.*?^```|`[^`\n]*`", re.MULTILINE | re.DOTALL)


def script_of(text):
    """The page with all but its Python blanked out, so that a traceback's line numbers are the page's."""
    script = ""
    for block in PYTHON_BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


def anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)
    }


@pytest.mark.parametrize(
    "page", [page for page in PAGES if script_of(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_the_examples_run_in_order(page, tmp_path):
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(script_of(page.read_text("utf-8")), "utf-8")
    status, printed = run_script(script, {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)})
    if "No module named 'torch'" in printed and not find_spec("torch"):
        pytest.skip("the rest of the page needs PyTorch")
    assert status == 0, printed[-3000:]


def test_an_example_that_fails_is_reported_on_its_line(tmp_path):
    (script := tmp_path / "page.py").write_text(script_of("Words.\n```python\nassert 1 + 1 == 3\n```\n"))
    status, printed = run_script(script, {})
    assert status == 1 and 'page.py", line 3' in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = ANY_BLOCK.sub("", page.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / file if file else page
        assert linked.exists(), file
        assert not anchor or anchor in anchors(linked), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    for path in re.findall(r"`(\w+/[\w/]+\.(?:py|h|json))`", page.read_text("utf-8")):
        assert (ROOT / path).exists() or (ROOT / "workbench" / path).exists(), path


def test_the_reading_order_names_real_places_in_about_3500_lines():
    page, lines = (ROOT / "docs" / "architecture.md").read_text("utf-8"), 0
    for path, starts in re.findall(r"(?m)^\| \d+ \| `(\S+)` \| (.*?) \|", page):
        text = (ROOT / "workbench" / path).read_text("utf-8")
        lines += text.count("\n")
        for name in re.findall(r"\w+", starts):
            assert re.search(rf"(def|class) {name}\b", text), f"{path} has no {name}"
    assert 3000 < lines < 4000
