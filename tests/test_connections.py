import gzip
import socketserver
import ssl
import threading
from contextlib import closing, contextmanager

import pytest
import trustme
from safetensors.torch import save

import inspector
from inspector import errors
from inspector.checkpoint import Checkpoint
from inspector.sources import http
from inspector.sources.access import Access
from tests.appserver import free_port
from tests.fakehub import FakeHub
from tests.helpers import assert_same, randn

WEIGHT = randn(3000, 1024)
FILES = {"model.safetensors": save({"w": WEIGHT})}


@pytest.mark.parametrize(("trusted", "host"), [(True, "127.0.0.1"), (False, "127.0.0.1"), (True, "other.invalid")])
def test_tls_needs_a_trusted_certificate_for_that_host(monkeypatch, tmp_path, request, trusted, host):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(host).configure_cert(context)
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    http._trusted_certificates.cache_clear()
    request.addfinalizer(http._trusted_certificates.cache_clear)
    with closing(FakeHub(tls=context)) as hub:
        hub.add("owner/model", FILES)
        if not trusted or host != "127.0.0.1":
            with pytest.raises(errors.NetworkError, match="certificate is not trusted"):
                Checkpoint.open("owner/model", Access(endpoint=hub.endpoint), inspector.Job())
            return
        model = Checkpoint.open("owner/model", Access(endpoint=hub.endpoint), inspector.Job())
        hub.faults = ["drop"]
        assert_same(model["w"].torch(), WEIGHT)
        assert model.bytes_read == hub.sent
        assert_same(model["w"].torch(), WEIGHT)
        assert len({each.connection for each in hub.seen("cdn")}) <= 4 < len(hub.seen("cdn"))


def test_a_proxy_from_the_environment_is_used(hub, publish, monkeypatch):
    # The fake Hub answers absolute URLs too, so it can stand in for a proxy to a port where nothing listens.
    monkeypatch.setenv("http_proxy", hub.endpoint)
    monkeypatch.setenv("no_proxy", "")
    access = Access(endpoint=f"http://127.0.0.1:{free_port()}")
    assert_same(Checkpoint.open(publish(FILES), access, inspector.Job())["w"].torch(), WEIGHT)


@contextmanager
def serving(reply):
    """A server that answers every request with the bytes that `reply` makes of its head, and then hangs up."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            head = b"".join(iter(self.rfile.readline, b"\r\n"))
            self.wfile.write(reply(head.decode()))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}/model.safetensors"
        server.shutdown()


SMALL = save({"w": WEIGHT[:3]})


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.0 200 OK\r\nX-Name: caf\xc3\xa9 \xff\r\n\r\n" + SMALL,
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(SMALL), SMALL),
        b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nConnection: close\r\n\r\n" + gzip.compress(SMALL),
    ],
    ids=["no length", "chunked", "gzip"],
)
def test_plain_servers_and_a_login_in_the_url(reply):
    with serving(lambda head: reply if "Basic bWU6cHc=" in head else b"HTTP/1.1 401 No\r\n\r\n") as address:
        assert_same(inspector.open(f"http://me:pw@{address}")["w"].torch(), WEIGHT[:3])
    with serving(lambda head: reply) as address:
        assert_same(inspector.open(f"http://{address}")["w"].torch(), WEIGHT[:3])


@pytest.mark.parametrize("location", ["http://[::zz]/", "http://127.0.0.1:port/", "ftp://127.0.0.1/x"])
def test_a_malformed_redirect(location):
    reply = f"HTTP/1.1 302 Found\r\nLocation: {location}\r\nContent-Length: 0\r\n\r\n".encode()
    with serving(lambda head: reply) as address, pytest.raises(errors.SourceError, match="malformed"):
        inspector.open(f"http://{address}")
