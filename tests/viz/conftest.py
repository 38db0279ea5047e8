import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import nbformat
import pytest
from playwright.sync_api import sync_playwright

from fsslab.viz.report import notebooks

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def jupyter_lab(folder):
    """A server on a free loopback port, with settings of its own. Gives its address and token."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, token = probe.getsockname()[1], secrets.token_hex()
    options = ["--no-browser", f"--port={port}", "--expose-app-in-browser", "--LabApp.extension_manager=readonly"]
    offline = ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    private = {"JUPYTER_CONFIG_DIR": str(folder / ".config"), "JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "fsslab", "lab", ".", *(f"--jupyter={option}" for option in options + offline)]
    server = subprocess.Popen(command, cwd=folder, env=os.environ | private, stderr=subprocess.DEVNULL)
    address = f"http://127.0.0.1:{port}"
    try:
        for _ in range(600):
            with suppress(OSError), urllib.request.urlopen(f"{address}/api"):
                break
            time.sleep(0.1)
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(f"{address}/api/contents")
        yield address, token
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """Opens a copy of a notebook in Chromium, with other parameters, and starts all of its cells."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    folder = tmp_path_factory.mktemp("lab")
    with jupyter_lab(folder) as (address, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)

        def start(name, **parameters):
            notebook = nbformat.read(notebooks()[name], 4)
            (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
            cell.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
            nbformat.write(notebook, folder / f"{name}.ipynb")
            page = browser.new_page(viewport={"width": 1500, "height": 5000})
            page.set_default_timeout(180_000)
            page.goto(f"{address}/lab/workspaces/{name}/tree/{name}.ipynb?token={token}")
            context = "window.jupyterapp?.shell.currentWidget?.sessionContext"
            page.wait_for_function(f"{context}?.kernelDisplayStatus === 'idle'")
            page.evaluate("() => { window.jupyterapp.commands.execute('notebook:run-all-cells') }")
            return page

        yield start
        browser.close()
