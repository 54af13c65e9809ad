"""Signing in with a pasted token."""

import gradio as gr

from inspector.errors import InspectorError
from inspector.job import Job
from inspector.render.html import render
from inspector.sources.access import checked_token
from inspector.sources.hub import whoami
from inspector.web.page import Page, notice
from inspector.web.runner import Updates
from inspector.web.visitor import Visitor


class Account:
    def __init__(self, page: Page, toggle: gr.Button) -> None:
        self._page = page
        self._toggle = page.output(toggle)
        with gr.Column(elem_id="account", variant="panel"):
            if page.settings.oauth:
                gr.LoginButton(size="md")
            self._status = page.panel("account-status")
            with gr.Row(elem_classes="inline"):
                self._token = page.output(
                    gr.Textbox(type="password", label="Hub token", placeholder="hf_…", container=False, scale=3)
                )
                submit = gr.Button("Use token", size="md", scale=0, min_width=100)
                self._sign_out = gr.Button("Sign out", size="md", scale=0, min_width=100, elem_id="sign-out")
        toggle.click(None, js="() => { document.body.classList.toggle('wi-show-account') }", api_visibility="private")
        page.on([submit.click, self._token.submit], self.sign_in, [self._token])
        page.on([self._sign_out.click], self.sign_out)
        if page.settings.oauth:
            # The login lives in a cookie, and would be back with the next page.
            self._sign_out.click(None, js="() => { location.assign('logout') }", api_visibility="private")

    def shown(self, visitor: Visitor) -> Updates:
        # The box is always emptied: Gradio's deep links would otherwise save what is in it.
        return {
            self._status: render("app", "account", visitor.account, self._fallback(visitor)),
            self._toggle: visitor.account or "Sign in",
            self._token: "",
        }

    def sign_in(self, visitor: Visitor, text: str) -> Updates:
        try:
            token = checked_token(str(text or ""))
            visitor.account, visitor.token = whoami(token, visitor.access.endpoint, Job()), token
        except InspectorError as error:
            return self.shown(visitor) | {self._status: notice(error)}
        return self.shown(visitor)

    def sign_out(self, visitor: Visitor) -> Updates:
        """What was opened with the token closes with it."""
        visitor.forget_results()
        visitor.token = visitor.account = None
        emptied = {panel: value for reset in self._page.sign_out_resets for panel, value in reset().items()}
        return self._page.cleared() | emptied | self.shown(visitor)

    def _fallback(self, visitor: Visitor) -> str:
        try:
            lent = bool(visitor.access.fallback_token()) and (not visitor.access.public or visitor.access.share_token)
        except InspectorError as error:
            return f"HF_TOKEN is set but unusable. {error}"
        if lent:
            return "The server's own token (HF_TOKEN or its saved login) is used instead."
        return "For gated or private repos, paste a read token. It is kept until this page closes."
