"""A real JupyterLab on this machine's loopback address, with a token, and a headless Chromium to drive it."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATIENCE_S = 180
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # every cell is in the page, in sight or not
}


def find_browser():
    """Skips the test if there is none, unless WORKBENCH_REQUIRE_BROWSER=1."""
    names = ("chromium", "chromium-browser", "google-chrome")
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    reason = f"needs a browser, and none of {', '.join(names)} is on the PATH"
    return (pytest.fail if os.environ.get("WORKBENCH_REQUIRE_BROWSER") == "1" else pytest.skip)(reason)


@contextmanager
def jupyterlab(folder, home):
    """Serves `folder`, with all of Jupyter's own files under `home`. It gives the address and the token."""
    for plugin, settings in SETTINGS.items():
        path = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    folders = "JUPYTER_CONFIG JUPYTER_DATA JUPYTER_RUNTIME JUPYTERLAB_WORKSPACES"
    token = secrets.token_hex(16)
    environment = os.environ | {f"{name}_DIR": str(home / name) for name in folders.split()}
    environment |= {
        "JUPYTERLAB_SETTINGS_DIR": str(home / "settings"),
        "IPYTHONDIR": str(home / "ipython"),
        "JUPYTER_TOKEN": token,
        "PYTHONPATH": str(ROOT),
    }
    options = ["--no-browser", "--ip=127.0.0.1", "--port=0", "--allow-root", "--expose-app-in-browser"]
    options += ["--LabApp.extension_manager=readonly", f"--ServerApp.root_dir={folder}"]  # it asks no index
    options += ["--LanguageServerManager.autodetect=False"]
    log = home / "jupyterlab.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options], env=environment, stdout=output, stderr=output
        )
    try:
        yield _address(server, home / "JUPYTER_RUNTIME", log), token
    finally:
        server.terminate()  # it shuts its kernels down first
        server.wait(PATIENCE_S)


def _address(server, runtime, log):
    deadline = time.monotonic() + PATIENCE_S
    while server.poll() is None and time.monotonic() < deadline:
        if "is running at" in log.read_text():
            return json.loads(next(runtime.glob("jpserver-*.json")).read_text())["url"]
        time.sleep(0.1)
    raise AssertionError(f"JupyterLab did not start:\n{log.read_text()}")


@contextmanager
def browser_page(executable):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        no_gpu = ["--disable-gpu", "--disable-software-rasterizer"]  # emulating one costs more than drawing
        browser = playwright.chromium.launch(executable_path=executable, args=no_gpu)
        try:
            page = browser.new_page(reduced_motion="reduce")
            page.set_default_timeout(PATIENCE_S * 1000)
            yield page
        finally:
            browser.close()


def open_lab(page, address, token):
    page.goto(f"{address}lab?token={token}")
    page.wait_for_function("window.jupyterapp?.restored.then(() => true)")


def open_notebook(page, name, width=1280):
    """Alone, in a window of this width. It waits for the kernel."""
    page.evaluate("() => [...jupyterapp.shell.widgets('main')].forEach(tab => tab.dispose())")
    page.set_viewport_size({"width": width, "height": 1100})
    command(page, "docmanager:open", path=name)
    page.wait_for_function(
        "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )


def command(page, name, **arguments):
    """Run one of JupyterLab's commands, as its menus do, and wait for it to end."""
    page.evaluate(
        "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
    )
