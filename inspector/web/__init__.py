"""The web app."""

import sys
import threading
from contextlib import suppress
from importlib.util import find_spec

import gradio as gr
from starlette.middleware import Middleware

from inspector.errors import UsageError
from inspector.render import html
from inspector.warmup import compile_kernels
from inspector.web import page
from inspector.web.app import build
from inspector.web.guard import Guard
from inspector.web.settings import Settings
from inspector.web.visitor import Visitors


def _share_the_process() -> None:
    # A small request takes the interpreter's lock hundreds of times, and by default waits 5 ms for it each time.
    sys.setswitchinterval(0.001)
    with suppress(ImportError, ValueError, OSError):
        import resource

        # Every open page keeps some connections to the Hub.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def launch(host: str | None = None, port: int | None = None) -> None:
    settings = Settings.from_environment(host)
    visitors = Visitors(settings)
    visitors.files.start_clean()
    _share_the_process()
    for chore in (visitors.keep_tidy, compile_kernels):
        threading.Thread(target=chore, daemon=True).start()
    try:
        build(visitors).launch(
            server_name=settings.host,
            server_port=port,
            theme=gr.themes.Default(primary_hue="indigo", neutral_hue="slate"),
            # Given as `css`, the rules would be rewritten, and those inside media queries lost.
            head=f"<style>{html.static('views.css')}{page.static('app.css')}</style>",
            app_kwargs={"middleware": [Middleware(Guard, files=visitors.files)]},
            max_file_size=settings.limits.upload_bytes,
            mcp_server=find_spec("mcp") is not None,
            footer_links=["api"],
            run_history=False,
            ssr_mode=False,
            enable_monitoring=False,
        )
    except OSError as error:
        raise UsageError(f"Cannot listen on {settings.host}: {error} Choose another port with --port.") from error
