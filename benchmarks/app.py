"""How soon the app serves its first page, and how soon a click shows a tensor's statistics in Chromium."""

import http.client
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import numpy as np
from safetensors.numpy import save_file

from benchmarks.measure import Process, Row, process, typical
from inspector.operations.warmup import compile_kernels
from tests.appserver import ROOT, free_port

_CLICKS = 15
_ONE_TEXTBOX = """
import gradio as gr
with gr.Blocks(analytics_enabled=False) as blocks:
    box = gr.Textbox(elem_id="box")
    box.submit(lambda text: text + "!", box, box, show_progress="hidden")
blocks.launch(server_name="127.0.0.1", ssr_mode=False)
"""
_BOX = 'document.querySelector("#box textarea, #box input")'
_PRESS_ENTER = f'() => {_BOX}.dispatchEvent(new KeyboardEvent("keypress", {{key: "Enter"}}))'
_CLICK_ROW = """([name]) => document.querySelector(`#names [data-value='"${name}"']`).click()"""
_HAS_FIGURE = '([, std]) => document.querySelector("#stats .wi-figures")?.textContent.includes(std)'
# Timed inside the page, so that Playwright's own round trips do not count. It ends once a frame has been painted.
_TIMED = """async (argument) => {
    const [act, isShown] = [ACT, IS_SHOWN];
    const frame = () => new Promise(requestAnimationFrame);
    const started = performance.now();
    act(argument);
    while (!isShown(argument)) {
        if (performance.now() - started > 60_000) throw new Error("Nothing was shown");
        await frame();
    }
    await new Promise((resolve) => setTimeout(resolve));
    return performance.now() - started;
}"""
_CLICK = _TIMED.replace("ACT", _CLICK_ROW).replace("IS_SHOWN", _HAS_FIGURE)
_SUBMIT = _TIMED.replace("ACT", _PRESS_ENTER).replace("IS_SHOWN", f"(count) => {_BOX}.value.length === count")


def _serves_page(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/")
        reply = connection.getresponse()
        return reply.status == http.client.OK and b"gradio_config" in reply.read()
    return False


@contextmanager
def _serving(arguments: Sequence[str], home: Path) -> Iterator[tuple[str, float]]:
    """Yields the address, and the seconds from starting Python to having the page."""
    port = free_port()
    settings = {"HF_HOME": str(home), "GRADIO_TEMP_DIR": str(home / "gradio"), "GRADIO_SERVER_PORT": str(port)}
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | settings, stdout=subprocess.DEVNULL
    ) as server:
        try:
            while not _serves_page(port):
                if server.poll() is not None:
                    raise RuntimeError("The server ended before it served a page")
                time.sleep(0.01)
            yield f"http://127.0.0.1:{port}/", time.perf_counter() - started
        finally:
            server.kill()


def _start(arguments: Sequence[str], home: Path) -> Process:
    with _serving(arguments, home) as (_, seconds):
        return Process(seconds, 0, "")


def _first_page(home: Path) -> Row:
    ours, least, importing = typical(
        partial(_start, ["app.py"], home),
        partial(_start, ["-c", _ONE_TEXTBOX], home),
        # Without Python's clearing up at the end, which a server has not done either.
        partial(process, [sys.executable, "-c", "import os, gradio; os._exit(0)"]),
    )
    ratio = ours.seconds / importing.seconds
    measured = (
        f"{ratio:.2f} × importing Gradio ({ours.seconds:.2f} s, {importing.seconds:.2f} s); "
        f"an app of one textbox takes {least.seconds / importing.seconds:.2f} ×"
    )
    return Row("`python app.py` to the first page", measured, "1.2 ×", ratio <= 1.2)


def _small_tensors(path: Path) -> list[tuple[str, str]]:
    """Each one's name, and its standard deviation as the page writes it."""
    random = np.random.default_rng(0)
    tensors = {f"w{chr(ord('a') + n)}": random.normal(0, n + 1, (192, 576)).astype(np.float16) for n in range(_CLICKS)}
    save_file(tensors, path)
    return [(name, f"{values.std(ddof=1, dtype=np.float64):.6g}") for name, values in tensors.items()]


def _click(folder: Path, browser: Any) -> Row:
    tensors = _small_tensors(path := folder / "small.safetensors")
    with _serving(["app.py"], folder) as (ours, _), _serving(["-c", _ONE_TEXTBOX], folder) as (least, _):
        page, plain = (browser.new_page(viewport={"width": 1440, "height": 1000}) for _ in range(2))
        plain.goto(least)
        plain.locator("#box").wait_for()
        page.goto(f"{ours}?{urlencode({'source': path})}")
        page.locator("#names .wi-row").first.wait_for()
        page.get_by_text("Checking…").wait_for(state="detached")
        clicks, trips, requests = [], [], []
        page.on("request", lambda request: request.url.startswith(ours) and requests.append(request.url))
        for count, tensor in enumerate(tensors, 1):
            page.wait_for_timeout(500)
            clicks.append(page.evaluate(_CLICK, tensor))
            page.wait_for_timeout(500)
            trips.append(plain.evaluate(_SUBMIT, count))
    click, events = statistics.median(clicks), sum("/queue/join" in url for url in requests)
    measured = (
        f"{click:.0f} ms, the first {clicks[0]:.0f} ms; {events / len(clicks):.1f} events a click; "
        f"an event of one textbox takes {statistics.median(trips):.0f} ms"
    )
    return Row("A click on a 221 KB local tensor to its statistics, in Chromium", measured, "200 ms", click <= 200)


def run(folder: Path) -> Iterator[Row]:
    from playwright.sync_api import sync_playwright

    from tests.web.browser.conftest import QUIET

    compile_kernels()
    yield _first_page(folder)
    with sync_playwright() as playwright:
        yield _click(folder, playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET))
