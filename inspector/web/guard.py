"""Stands in front of Gradio: serves our own routes, and lets through only those of Gradio's that we use."""

import json
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from anyio import to_thread
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inspector.errors import QuotaError
from inspector.web import api, downloads
from inspector.web.runner import explained
from inspector.web.visitor import Visitors

COOKIE = "weight_inspector_browser"
# Among the rest are routes that serve Gradio's whole cache, relay URLs and save a page's values to disk.
_OPEN = re.compile(
    r"""
    (GET|HEAD)[ ](
        /? | /(config/? | theme\.css | favicon\.ico | manifest\.json | robots\.txt) | /(assets|static)/.+
        | /login/(huggingface|callback) | /logout
        | /gradio_api/(info/? | openapi\.json | app_id | startup-events | queue/data | heartbeat/[^/]+)
        | /gradio_api/call/(v2/)?\w+/\w+
    )
    | POST[ ]/gradio_api/(queue/join | cancel | reset/? | upload | call/(v2/)?\w+/?)
    | (GET|POST|DELETE)[ ]/gradio_api/mcp(/ | /http/? | /sse | /schema | /messages/?)?
    """,
    re.VERBOSE,
)
_PLAIN_CALL = re.compile(r"/gradio_api/call/(\w+)/?")
_LOGIN_LOOP = "4"
"""Gradio begins a login again and again while its cookie does not come back."""
_NO_COOKIES = "This browser keeps no cookies here, so the login cannot finish. Go back, and paste a token instead."
_LARGEST_BODY = 1 << 20
_FORM_OVERHEAD = 1 << 16
_DOWNLOAD_HEADERS = {
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-store",
}


class _RefusedError(Exception):
    """Its arguments are the status and the message."""


@asynccontextmanager
async def guarding(visitors: Visitors, app: Starlette) -> AsyncIterator[None]:
    """As the app's lifespan: a middleware that is merely listed ends up behind those that Gradio adds."""
    assert app.middleware_stack
    app.middleware_stack = Guard(app.middleware_stack, visitors)
    yield


class Guard:
    def __init__(self, app: ASGIApp, visitors: Visitors) -> None:
        self._app = app
        self._visitors = visitors

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] != "http":
            await send({"type": "websocket.close"})
        else:
            try:
                await self._serve(scope, receive, send)
            except ClientDisconnect:
                pass
            except _RefusedError as refusal:
                status, message = refusal.args
                await JSONResponse({"error": message, "detail": message}, status)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), _route(scope)
        app = self._app
        if path.startswith(downloads.ROUTE):
            app = self._download(request, path)
        elif request.method == "POST" and path in ("/visit/stay", "/visit/leave"):
            heard = self._visitors.hear((await _body(request)).decode("latin-1"), leaving=path.endswith("leave"))
            app = Response(status_code=204 if heard else 410)
        elif not _OPEN.fullmatch(f"{request.method} {path}"):
            raise _RefusedError(403, "This route is closed.")
        elif path == "/gradio_api/upload":
            await self._check_upload(request)
        elif request.method == "POST":
            receive = _replaying(self._checked(await _body(request), path), receive)
        elif path == "/login/huggingface" and request.query_params.get("_nb_redirects") == _LOGIN_LOOP:
            app = PlainTextResponse(_NO_COOKIES, 400)
        if path.startswith("/gradio_api/mcp"):
            scope["headers"] = [*scope["headers"], (api.MCP_HEADER.encode(), b"1")]
        await app(scope, receive, _with_cookies(request, send, greet=path in ("", "/")))

    def _download(self, request: Request, path: str) -> Response:
        proof = downloads.key_of(path), request.cookies.get(COOKIE), request.headers.get("if-range")
        for visitor in self._visitors.present():
            if found := visitor.downloads.admit(*proof):
                headers = _DOWNLOAD_HEADERS | {"ETag": found.etag}
                return FileResponse(found.path, 200, headers, "application/octet-stream", filename=found.path.name)
        raise _RefusedError(404, downloads.GONE)

    async def _check_upload(self, request: Request) -> None:
        if not (length := request.headers.get("content-length", "")).isdecimal():
            raise _RefusedError(411, "An upload must state its length.")
        try:
            await to_thread.run_sync(self._visitors.files.make_room, max(int(length) - _FORM_OVERHEAD, 0), "upload")
        except QuotaError as error:
            way_out = self._visitors.settings.at_home("weight-inspector info FILE")
            raise _RefusedError(413, str(explained(error, way_out))) from None

    def _checked(self, body: bytes, path: str) -> bytes:
        """Gradio downloads or opens whatever an input calls a file, before any handler sees it."""

        def refuse_foreign_path(fields: dict[str, Any]) -> dict[str, Any]:
            if "path" in fields and not self._visitors.files.is_fresh_upload(fields["path"]):
                raise _RefusedError(403, "Only files that you have just uploaded are accepted.")
            return fields

        try:
            sent = json.loads(body or b"null", object_hook=refuse_foreign_path)
        except (ValueError, RecursionError):
            raise _RefusedError(400, "The request is not valid JSON.") from None
        if (call := _PLAIN_CALL.fullmatch(path)) and isinstance(sent, dict) and isinstance(sent.get("data"), list):
            return json.dumps(sent | {"data": api.with_defaults(call[1], sent["data"])}).encode()
        return body


def _route(scope: Scope) -> str:
    """A proxy may keep the prefix that the app is served under, or strip it."""
    path, prefix = str(scope["path"]), scope.get("root_path", "").rstrip("/")
    return path.removeprefix(prefix) if f"{path}/".startswith(f"{prefix}/") else path


async def _body(request: Request) -> bytes:
    body = b""
    async for part in request.stream():
        body += part
        if len(body) > _LARGEST_BODY:
            raise _RefusedError(413, "That request is too large.")
    return body


def _replaying(body: bytes, receive: Receive) -> Receive:
    pending: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return pending.pop() if pending else await receive()

    return replay


def _with_cookies(request: Request, send: Send, greet: bool) -> Send:
    """A Space is shown in a frame of another site, where only a partitioned cookie is kept: ours, and the login's."""
    secure = request.headers.get("x-forwarded-proto", request.url.scheme) == "https"

    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = list(message["headers"])
            if greet and COOKIE not in request.cookies:
                reach = "SameSite=None; Secure" if secure else "SameSite=Lax"
                cookie = f"{COOKIE}={secrets.token_urlsafe(18)}; Path=/; HttpOnly; {reach}"
                headers.append((b"set-cookie", cookie.encode()))
            message["headers"] = [
                (name, value + b"; Partitioned" if secure and name == b"set-cookie" else value)
                for name, value in headers
            ]
        await send(message)

    return sending
