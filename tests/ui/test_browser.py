"""The first lesson in a real JupyterLab, as a learner would use it."""

import shutil
from types import SimpleNamespace

import nbformat
import pytest

from tests.ui.lab import ROOT, browser_page, command, find_browser, jupyterlab, open_lab, open_notebook

ERRORS = '[data-mime-type="application/vnd.jupyter.stderr"], .jupyter-widgets-error-widget, .wb-problem'
SMALLEST_TEXT = """svg => Math.min(...[...svg.querySelectorAll("text")].map(
    text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().d))"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """One server and one page for all the tests, as each takes seconds to start."""
    browser, folder, home = find_browser(), *map(tmp_path_factory.mktemp, ("notebooks", "home"))
    with jupyterlab(folder, home) as (address, token), browser_page(browser) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        open_lab(page, address, token)
        yield SimpleNamespace(folder=folder, address=address, page=page, requests=requests)


@pytest.fixture
def page(lab):
    return lab.page


def test_the_first_lesson_runs_follows_its_controls_and_tunes(lab, page):
    from playwright.sync_api import expect

    (lesson,) = (ROOT / "notebooks").glob("01_*.ipynb")
    shutil.copy(lesson, lab.folder)
    open_notebook(page, lesson.name)
    command(page, "notebook:clear-all-cell-outputs")
    command(page, "notebook:run-all-cells")
    assert page.locator(ERRORS).all_inner_texts() == []

    explorer = page.locator(".wb-explorer").first
    cuda = explorer.locator(".wb-view")
    expect(cuda).to_contain_text("__global__")

    def choices(knob):
        label = page.locator("label").get_by_text(knob, exact=True)
        return explorer.locator(".widget-toggle-buttons", has=label).get_by_role("button")

    before = cuda.text_content()
    choices("binding").last.click()
    expect(cuda).not_to_have_text(before)
    expect(cuda).not_to_contain_text("float4")
    choices("lanes").get_by_text("4").click()
    expect(cuda).to_contain_text("float4")

    choices("binding").first.click()
    explorer.get_by_role("button", name="Tune").click()
    expect(explorer.get_by_text("Tuned.").or_(page.locator(ERRORS))).to_be_visible()
    expect(choices("binding").first).not_to_contain_class("mod-active")  # the lesson starts on a slow one
    for tab in explorer.locator(".wb-tabs button").all()[3:]:
        before = cuda.text_content()
        tab.click()
        expect(cuda).not_to_have_text(before)
        assert page.locator(ERRORS).all_inner_texts() == []

    explorer.get_by_role("button", name="History").click()
    explorer.locator(".wb-row", has=page.get_by_role("button", name="row 0")).click()
    expect(choices("binding").first).to_contain_class("mod-active")
    choices("binding").last.click()

    # Running the cell again leaves one set of controls, back at their start.
    count = page.locator(".wb-explorer").count()
    page.locator(".jp-CodeCell", has=explorer).first.locator(".cm-content").click()
    command(page, "notebook:run-cell")
    expect(choices("binding").first).to_contain_class("mod-active")
    expect(page.locator(".wb-explorer")).to_have_count(count)
    assert page.locator(ERRORS).all_inner_texts() == []
    assert [url for url in lab.requests if not url.startswith((lab.address, "data:", "blob:"))] == []


def write_notebook(path, cells):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, path)


CELLS = [
    """
import pathlib, time, workbench as wb
from tests.ui.subjects import SAXPY, tiled

def space(s, knob):
    knob("flag", [False, True]), knob("menu", list("abcde")), knob("many", range(5, 999))
    return tiled(s, knob)

wb.explore(*SAXPY, space=space, target="sim")
""",
    """
pathlib.Path("busy").touch()
while pathlib.Path("busy").exists():
    time.sleep(0.05)
""",
]


def test_in_a_narrow_window_it_stays_legible_and_greys_while_python_is_busy(lab, page):
    from playwright.sync_api import expect

    write_notebook(lab.folder / "busy.ipynb", CELLS)
    open_notebook(page, "busy.ipynb", width=900)
    page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells') }")
    explorer = page.locator(".wb-explorer")
    notice, figures = explorer.locator(".wb-waiting"), explorer.locator(".wb-live:visible").first
    expect(explorer.locator(".wb-view")).to_contain_text("__global__")
    while not (lab.folder / "busy").exists():
        page.wait_for_timeout(50)

    def click(name):
        return explorer.get_by_role("button", name=name, exact=True).click

    def slide(slider, key):
        return lambda: explorer.get_by_role("slider").nth(slider).press(key)

    menu, checkbox = explorer.get_by_label("menu"), explorer.get_by_role("checkbox")
    for there, back in (
        (click("4"), click("1")),
        (click("PTX"), click("CUDA")),
        (checkbox.check, checkbox.uncheck),
        (lambda: menu.select_option(index=2), lambda: menu.select_option(index=0)),
        (slide(0, "ArrowRight"), slide(0, "ArrowLeft")),
        (slide(1, "ArrowRight"), slide(1, "ArrowLeft")),
    ):
        there()
        expect(notice).to_be_visible()
        expect(figures).to_have_css("opacity", "0.4")
        back()
        expect(notice).to_be_hidden()
    click("4")()
    (lab.folder / "busy").unlink()
    expect(explorer.locator(".wb-view")).to_contain_text("float4")
    expect(figures).to_have_css("opacity", "1")

    # Each element is found and measured in one step, as a background answer may redraw the view.
    widths = "top => [...top.querySelectorAll('.wb-line>tt')].map(tt => tt.getBoundingClientRect().width)"
    smallest_text = f"top => ({SMALLEST_TEXT})(top.querySelector('.wb-view svg'))"
    assert min(explorer.evaluate(widths)) > 350
    for tab in ("Threads", "Sectors", "Occupancy", "Roofline", "History"):
        before = explorer.locator(".wb-view").text_content()
        click(tab)()
        expect(explorer.locator(".wb-view")).not_to_have_text(before)
        expect(explorer.locator(".wb-view svg")).to_be_visible()
        assert explorer.evaluate(smallest_text) >= 9.5


CUDA_CELL = """
import workbench as wb
from tests.ui.subjects import TRANSPOSE, TRANSPOSE_ARGS, tiles, transposed

wb.explore(wb.from_cuda(TRANSPOSE), *TRANSPOSE_ARGS, space=tiles, against=transposed, target="sim")
"""


def test_the_check_and_the_counters_follow_cuda_as_it_is_typed(lab, page):
    pytest.importorskip("cuda.bindings.nvrtc")
    from playwright.sync_api import expect

    write_notebook(lab.folder / "cuda.ipynb", [CUDA_CELL])
    open_notebook(page, "cuda.ipynb")
    command(page, "notebook:run-all-cells")
    explorer = page.locator(".wb-explorer")
    box, verdict, view = (explorer.locator(part) for part in ("textarea", ".wb-verdict", ".wb-view"))
    marked = explorer.locator(".wb-numbers .wb-wrong")
    expect(verdict).to_contain_text("No faults")
    explorer.get_by_role("button", name="Edit CUDA").click()

    def select(words):
        start = box.input_value().index(words)
        box.focus()
        box.evaluate("(box, range) => box.setSelectionRange(...range)", [start, start + len(words)])

    # The keys go on from where they were, though the page is redrawn between them.
    select("__syncthreads();")
    place = box.bounding_box()
    page.keyboard.type("__sync")
    expect(marked.first).to_have_text("5")
    expect(explorer.locator(".wb-problem")).to_contain_text("Cannot compile")
    assert box.bounding_box() == place
    page.keyboard.type("warp();")
    expect(verdict).to_contain_text("race on shared tile")
    expect(marked).to_have_text(["4", "6"])
    select("warp")
    page.keyboard.type("threads")
    select("PAD")
    page.keyboard.type("PAD + 1")
    explorer.get_by_role("button", name="16", exact=True).click()
    expect(verdict).to_contain_text("No faults in 4,096 threads in 16 blocks")
    expect(view).to_contain_text("TILE + PAD + 1")
    explorer.get_by_role("button", name="32", exact=True).click()
    expect(view).to_contain_text("load tile: no bank conflict")

    explorer.get_by_role("button", name="Revert").click()
    expect(view).to_contain_text("32-way conflict")
    assert "PAD + 1" not in box.input_value()
    explorer.get_by_role("button", name="Restore edit").click()
    expect(view).to_contain_text("TILE + PAD + 1")
    assert page.locator(ERRORS).all_inner_texts() == []
