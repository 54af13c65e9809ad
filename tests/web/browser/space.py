"""A Space on loopback: the app behind a TLS relay, another site that frames it, and a stand-in for the Hub's login."""

import html
import json
import re
import select
import socket
import socketserver
import ssl
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import trustme
from joserfc import jwt
from joserfc.jwk import RSAKey

from tests.appserver import running_app

OTHER_SITE = "site.test"
SANDBOX = "allow-scripts allow-same-origin allow-downloads"


def _serve(server):
    server.daemon_threads, server.block_on_close = True, False
    server.handle_error = lambda *_: None  # Connections are cut on purpose.
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server


def _tls(host):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert(host).configure_cert(context)
    return context


class Relay:
    """Ends TLS, and passes requests on with their paths as they are."""

    def __init__(self):
        self.port_behind = None
        self.drops_cookies = self.is_down = False
        self._tls = _tls("127.0.0.1")
        self._open = set()
        socketserver.ThreadingTCPServer.request_queue_size = 128
        self._server = _serve(socketserver.ThreadingTCPServer(("127.0.0.1", 0), self._handle))
        self.host = f"127.0.0.1:{self._server.server_address[1]}"

    def cut(self):
        for connection in list(self._open):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self.cut()

    def _handle(self, connection, *_):
        if self.is_down:
            return
        # TLS is pumped by one thread, since an SSL socket may not be read and written at once.
        with (
            self._tls.wrap_socket(connection, server_side=True) as browser,
            socket.create_connection(("127.0.0.1", self.port_behind)) as app,
        ):
            self._open.add(browser)
            try:
                self._pump(browser, app)
            finally:
                self._open.discard(browser)

    def _pump(self, browser, app):
        pending, body_left = b"", 0
        while True:
            ready = [browser] if browser.pending() else select.select([browser, app], [], [])[0]
            if not (data := ready[0].recv(1 << 16)):
                return
            if ready[0] is app:
                browser.sendall(data)
                continue
            pending += data
            while pending and (body_left or b"\r\n\r\n" in pending):
                if body_left:
                    part, pending = pending[:body_left], pending[body_left:]
                    body_left -= len(part)
                else:
                    head, _, pending = pending.partition(b"\r\n\r\n")
                    length = re.search(rb"(?i)\ncontent-length: (\d+)", head)
                    part, body_left = self._forwarded(head), int(length[1]) if length else 0
                app.sendall(part)

    def _forwarded(self, head):
        head = re.sub(rb"(?i)\r\ncookie:[^\r]*", b"", head) if self.drops_cookies else head
        return head + f"\r\nX-Forwarded-Proto: https\r\nX-Forwarded-Host: {self.host}\r\n\r\n".encode()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, body, kind="application/json", status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": len(body.encode()), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())


class Site:
    """Shows any address in a sandboxed frame."""

    def __init__(self):
        class Handler(_Handler):
            def do_GET(self):
                address = html.escape(dict(parse_qsl(urlsplit(self.path).query)).get("app", ""))
                frame = f'<iframe name="app" src="{address}" sandbox="{SANDBOX}" allow="clipboard-write"'
                self.reply(f'<body style="margin:0">{frame} style="border:0;width:100%;height:99vh">', "text/html")

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.socket = _tls(OTHER_SITE).wrap_socket(
            self._server.socket, server_side=True, do_handshake_on_connect=False
        )
        _serve(self._server)

    def framing(self, address):
        return f"https://{OTHER_SITE}:{self._server.server_port}/?{urlencode({'app': address})}"

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Provider:
    """OpenID Connect, in which bob agrees at once. `asked` holds the queries of his authorisations."""

    def __init__(self, relay):
        provider, key = self, RSAKey.generate_key(2048, {"kid": "1"})
        self.asked = []

        class Handler(_Handler):
            def do_GET(self):
                url = urlsplit(self.path)
                if url.path == "/authorize":
                    provider.asked.append(query := dict(parse_qsl(url.query)))
                    back = f"{query['redirect_uri']}&{urlencode({'code': 'granted', 'state': query['state']})}"
                    return self.reply("", status=302, Location=back)
                routes = {"authorization_endpoint": f"https://{relay.host}/authorize"}
                routes |= {"token_endpoint": f"{provider.url}/token", "jwks_uri": f"{provider.url}/keys"}
                keys = {"keys": [key.as_dict(private=False)]}
                return self.reply(json.dumps(keys if url.path == "/keys" else {"issuer": provider.url, **routes}))

            def do_POST(self):
                form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
                if form["code"] != "granted" or self.headers["Authorization"] != "Basic aWQ6c2VjcmV0":
                    return self.reply('{"error": "invalid_grant"}', status=400)
                now = int(time.time())
                claims = {"iss": provider.url, "aud": "id", "sub": "1", "iat": now, "exp": now + 600}
                claims |= {"name": "Bob", "preferred_username": "bob", "profile": "", "picture": ""}
                identity = jwt.encode(
                    {"alg": "RS256", "kid": "1"}, claims | {"nonce": provider.asked[-1]["nonce"]}, key
                )
                grant = {"access_token": "hf_bob", "token_type": "Bearer", "expires_in": 600, "scope": "openid"}
                return self.reply(json.dumps(grant | {"id_token": identity}))

        self._server = _serve(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        relay.port_behind = self._server.server_port
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def close(self):
        self._server.shutdown()
        self._server.server_close()


@contextmanager
def behind(relay, home, prefix="", **settings):
    with running_app(home, **settings) as process:
        relay.port_behind = urlsplit(process.url).port
        process.direct, process.url = process.url, f"https://{relay.host}{prefix}/"
        process.relay, process.home = relay, home
        yield process


@contextmanager
def running_space(home, **settings):
    with (
        closing(Relay()) as relay,
        closing(Relay()) as login_relay,
        closing(Provider(login_relay)) as provider,
        closing(Site()) as site,
    ):
        settings |= {"SYSTEM": "spaces", "SPACE_ID": "owner/space", "SPACE_HOST": relay.host}
        settings |= {"OAUTH_CLIENT_ID": "id", "OAUTH_CLIENT_SECRET": "secret", "OAUTH_SCOPES": "openid"}
        with behind(
            relay, home, GRADIO_SERVER_NAME="127.0.0.1", OPENID_PROVIDER_URL=provider.url, **settings
        ) as process:
            process.site, process.provider = site, provider
            yield process
