"""Stands in front of Gradio: delivers downloads, and closes the routes that would serve or fetch other things."""

import json
import re
import secrets
from pathlib import Path
from typing import Any

from anyio import to_thread
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inspector.errors import QuotaError
from inspector.web.files import DOWNLOADS, Files

COOKIE = "weight_inspector_browser"
# Gradio's file routes serve its whole cache and relay URLs; deep links save a page's values to disk.
_CLOSED = re.compile(r"/gradio_api/+(file[=/]|proxy=|deep_link|run-history|component_server|process_recording)")
_UPLOAD = re.compile(r"/gradio_api/+upload/*$")
_LARGEST_BODY = 1 << 20
_FORM_OVERHEAD = 1 << 16
_DOWNLOAD_HEADERS = {
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-store",
}


def _refusal(status: int, message: str) -> Response:
    return JSONResponse({"error": message, "detail": message}, status)


class Guard:
    def __init__(self, app: ASGIApp, files: Files) -> None:
        self._app = app
        self._files = files

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, path = Request(scope, receive), scope["path"]
        response = None
        if path.startswith(DOWNLOADS):
            response = self._download(path.removeprefix(DOWNLOADS).partition("/")[0], request.cookies.get(COOKIE))
        elif _CLOSED.search(path):
            response = _refusal(403, "This route is closed.")
        elif request.method == "POST" and _UPLOAD.search(path):
            response = await self._check_upload(request)
        elif request.method == "POST":
            body = await _body(request)
            response, receive = self._check_body(body), _replaying(body, receive)
        elif path == "/" and COOKIE not in request.cookies:
            send = _setting_cookie(send, request.headers.get("x-forwarded-proto", scope["scheme"]) == "https")
        await (response or self._app)(scope, receive, send)

    def _download(self, key: str, browser: str | None) -> Response:
        if not (path := self._files.find(key, browser)):
            return _refusal(404, "That file has expired, or is not yours. Export it again.")
        return FileResponse(path, headers=_DOWNLOAD_HEADERS, media_type="application/octet-stream", filename=path.name)

    async def _check_upload(self, request: Request) -> Response | None:
        if not (length := request.headers.get("content-length", "")).isdecimal():
            return _refusal(411, "An upload must state its length.")
        try:
            await to_thread.run_sync(self._files.make_room, max(int(length) - _FORM_OVERHEAD, 0), "upload")
        except QuotaError as error:
            return _refusal(413, f"{error} On your own machine: weight-inspector info FILE")
        return None

    def _check_body(self, body: bytes) -> Response | None:
        """Gradio downloads or opens whatever an input calls a file, before any handler sees it."""
        if len(body) > _LARGEST_BODY:
            return _refusal(413, "That request is too large.")
        foreign = []

        def note_path(fields: dict[str, Any]) -> None:
            if "path" in fields and not self._is_fresh_upload(fields["path"]):
                foreign.append(fields["path"])

        try:
            json.loads(body or b"null", object_hook=note_path)
        except (ValueError, RecursionError):
            return _refusal(400, "The request is not valid JSON.")
        return _refusal(403, "Only files that you have just uploaded are accepted.") if foreign else None

    def _is_fresh_upload(self, path: Any) -> bool:
        return (
            isinstance(path, str)
            and "\0" not in path
            and Path(path).is_absolute()
            and Path(path).resolve().parent.parent == self._files.root
        )


async def _body(request: Request) -> bytes:
    body = b""
    async for part in request.stream():
        body += part
        if len(body) > _LARGEST_BODY:
            break
    return body


def _replaying(body: bytes, receive: Receive) -> Receive:
    pending: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return pending.pop() if pending else await receive()

    return replay


def _setting_cookie(send: Send, secure: bool) -> Send:
    # A Space is shown in a frame of another site, where only a partitioned cookie is kept.
    reach = "SameSite=None; Secure; Partitioned" if secure else "SameSite=Lax"
    cookie = f"{COOKIE}={secrets.token_urlsafe(18)}; Path=/; HttpOnly; {reach}".encode()

    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"set-cookie", cookie)]
        await send(message)

    return sending
