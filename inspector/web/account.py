"""Signing in, with a pasted token or the Hub's own login, and signing out."""

from collections.abc import Iterator

import gradio as gr

from inspector.core.job import Job
from inspector.errors import InspectorError
from inspector.render.html import render
from inspector.sources.access import checked_token
from inspector.sources.hub.source import whoami
from inspector.web.page import Page, Step, notice, steps
from inspector.web.runner import Updates
from inspector.web.visitor import Visitor


class Account:
    def __init__(self, page: Page, toggle: gr.Button) -> None:
        self._page = page
        self._toggle = page.output(toggle)
        with gr.Column(elem_id="account", variant="panel"):
            if page.settings.oauth:
                # Gradio adds its login routes for this button, which itself would lose the view on the way back.
                gr.LoginButton(visible=False)
                login = gr.Button("Sign in with Hugging Face", variant="huggingface", size="md", elem_id="login")
                page.in_browser(login, "weightInspector.signIn()")
            self._status = page.panel("account-status")
            with gr.Row(elem_classes="inline"):
                self._token = page.output(
                    gr.Textbox(type="password", label="Hub token", placeholder="hf_…", container=False, scale=3)
                )
                submit = gr.Button("Use token", size="md", scale=0, min_width=100)
                sign_out = gr.Button("Sign out", size="md", scale=0, min_width=100, elem_id="sign-out")
        page.in_browser(toggle, "document.body.classList.toggle('wi-show-account')")
        page.on([submit.click, self._token.submit], self.sign_in, [self._token])
        page.on([sign_out.click], self.sign_out)

    def shown(self, visitor: Visitor) -> Updates:
        # The box is always emptied: Gradio's deep links would otherwise save what is in it.
        return {
            self._status: render("app", "account", visitor.account, self._fallback(visitor)),
            self._toggle: visitor.account or "Sign in",
            self._token: "",
        }

    def sign_in(self, visitor: Visitor, text: str) -> Iterator[Step]:
        try:
            token = checked_token(str(text or ""))
            account = whoami(token, visitor.access.endpoint, Job())
        except InspectorError as error:
            yield self.shown(visitor) | {self._status: notice(error) + self.shown(visitor)[self._status]}
            return
        emptied = self.sign_out(visitor) if visitor.account not in (None, account) else {}
        visitor.account, visitor.token = account, token
        yield emptied | self.shown(visitor)
        if visitor.unopened:
            yield from steps(self._page.actions["open"](visitor, visitor.unopened["source"]))

    def sign_out(self, visitor: Visitor) -> Updates:
        page = self._page
        for other in page.visitors.present() if visitor.shares_login else ():
            if other is not visitor and other.shares_login and other.token == visitor.token:
                other.sign_out()
                other.has_arrived = False
        visitor.sign_out()
        # The Hub's login lives in a cookie, and would be back with the next page.
        logout = page.effect(logout=True) if page.settings.oauth else {}
        return page.without_results() | self.shown(visitor) | page.address(visitor) | logout

    def _fallback(self, visitor: Visitor) -> str:
        try:
            lent = bool(visitor.access.fallback_token()) and (not visitor.access.public or visitor.access.share_token)
        except InspectorError as error:
            return f"HF_TOKEN is set but unusable. {error}"
        if lent:
            return "The server's own token (HF_TOKEN or its saved login) is used instead."
        return "For gated or private repos, paste a read token. It is kept until this page closes."
