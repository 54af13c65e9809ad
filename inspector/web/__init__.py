"""The web app."""

import json
import os
import sys
import threading
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

import gradio as gr

from inspector.errors import UsageError
from inspector.render import html
from inspector.web import page
from inspector.web.app import build
from inspector.web.guard import guarding
from inspector.web.settings import Settings
from inspector.web.visitor import PARAMETERS, Visitors
from inspector.web.warming import warm_up


def _share_the_process() -> None:
    # A small request takes the interpreter's lock hundreds of times, and by default waits 5 ms for it each time.
    sys.setswitchinterval(0.001)
    # After every event Gradio sums up its last 10,000 with pandas, for a monitoring page that is switched off.
    os.environ.setdefault("GRADIO_ANALYTICS_CACHE_FREQUENCY", str(sys.maxsize))
    with suppress(ImportError, ValueError, OSError):
        import resource

        # Every open page keeps some connections to the Hub.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _theme() -> gr.themes.Base:
    # Gradio's own choice is 400 and 600, and its file for 600 lacks the Latin letters.
    text, mono = (gr.themes.LocalFont(name, weights=(400, 700)) for name in ("Source Sans Pro", "IBM Plex Mono"))
    return gr.themes.Default(
        primary_hue="indigo", neutral_hue="slate", font=(text, "sans-serif"), font_mono=(mono, "monospace")
    )


def _head() -> str:
    # Given as `css`, the rules would be rewritten, and those inside media queries lost.
    style = html.static("views.css") + page.static("app.css")
    script = f"const settings = {json.dumps({'parameters': PARAMETERS})};\n{page.static('visit.js')}"
    script += page.static("panel.js") + page.static("stream.js")
    return f"<style>{style}</style><script>{{{script}}}</script>"


def launch(host: str | None = None, port: int | None = None) -> None:
    settings = Settings.from_environment(host)
    visitors = Visitors(settings)
    visitors.files.start_clean()
    _share_the_process()
    blocks = build(visitors)
    try:
        blocks.launch(
            server_name=settings.host,
            server_port=port,
            theme=_theme(),
            head=_head(),
            app_kwargs={"lifespan": partial(guarding, visitors)},
            max_file_size=settings.limits.upload_bytes,
            mcp_server=find_spec("mcp") is not None,
            footer_links=["api"],
            run_history=False,
            ssr_mode=False,
            enable_monitoring=False,
            prevent_thread_lock=True,
        )
    except OSError as error:
        raise UsageError(f"Cannot listen on {settings.host}: {error} Choose another port with --port.") from error
    for chore in (visitors.keep_tidy, warm_up):
        threading.Thread(target=chore, daemon=True).start()
    blocks.block_thread()
