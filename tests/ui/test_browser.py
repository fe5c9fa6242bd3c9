"""The first lesson in a real JupyterLab, as a learner would use it."""

import shutil

from tests.ui.lab import ROOT, browser_page, command, find_browser, jupyterlab, open_notebook

ERRORS = '[data-mime-type="application/vnd.jupyter.stderr"], .jupyter-widgets-error-widget, .wb-problem'


def test_the_first_lesson_runs_follows_its_controls_and_tunes(tmp_path):
    browser = find_browser()
    from playwright.sync_api import expect

    (lesson,) = (ROOT / "notebooks").glob("01_*.ipynb")
    (folder := tmp_path / "course").mkdir()
    shutil.copy(lesson, folder)
    with jupyterlab(folder, tmp_path) as (address, token), browser_page(browser) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        open_notebook(page, address, token, lesson.name)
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

        # Running the cell again leaves one set of controls, back at their start.
        count = page.locator(".wb-explorer").count()
        page.locator(".jp-CodeCell", has=explorer).first.locator(".cm-content").click()
        command(page, "notebook:run-cell")
        expect(choices("binding").first).to_contain_class("mod-active")
        expect(page.locator(".wb-explorer")).to_have_count(count)
        assert page.locator(ERRORS).all_inner_texts() == []
        assert [url for url in requests if not url.startswith((address, "data:", "blob:"))] == []
