"""The web app."""

from inspector.errors import UsageError


def launch(host: str | None = None, port: int | None = None) -> None:
    import gradio as gr

    from inspector.render import html
    from inspector.web import page
    from inspector.web.app import build
    from inspector.web.settings import Settings

    settings = Settings.from_environment(host)
    try:
        build(settings).launch(
            server_name=settings.host,
            server_port=port,
            theme=gr.themes.Default(primary_hue="indigo", neutral_hue="slate"),
            # Given as `css`, the rules would be rewritten, and those inside media queries lost.
            head=f"<style>{html.static('views.css')}{page.static('app.css')}</style>",
            max_file_size="2gb" if settings.public else None,
            footer_links=["api"],
            run_history=False,
            ssr_mode=False,
            enable_monitoring=False,
        )
    except OSError as error:
        raise UsageError(f"Cannot listen on {settings.host}: {error} Choose another port with --port.") from error
