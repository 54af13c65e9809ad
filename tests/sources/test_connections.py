import gzip
import re
import select
import socket
import socketserver
import ssl
import threading
from contextlib import closing, contextmanager, suppress
from importlib import import_module

import pytest
import trustme
from safetensors.torch import save

import inspector
from inspector import errors
from inspector.checkpoint.checkpoint import Checkpoint
from inspector.sources.access import Access
from inspector.sources.http import transport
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
    transport._trusted_certificates.cache_clear()
    request.addfinalizer(transport._trusted_certificates.cache_clear)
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


@pytest.fixture
def secure_hub(monkeypatch, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    transport._trusted_certificates.cache_clear()
    with closing(FakeHub(tls=context)) as hub:
        hub.add("owner/model", FILES)
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        yield hub
    transport._trusted_certificates.cache_clear()


class Tunnel(socketserver.StreamRequestHandler):
    """A proxy to ports of this machine, by CONNECT or SOCKS5, that wants the login `me` with `p@ss`."""

    rbufsize = 0

    def handle(self):
        if port := self.socks() if self.rfile.read(1) == b"\x05" else self.connect():
            self.server.ports.add(port)
            with socket.create_connection(("127.0.0.1", port)) as onward, suppress(OSError):
                other = {self.connection: onward, onward: self.connection}
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)

    def connect(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n")).decode()
        allowed = "Basic bWU6cEBzcw==" in head
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n" if allowed else b"HTTP/1.1 407 No\r\n\r\n")
        return allowed and int(re.search(r":(\d+) ", head)[1])

    def socks(self):
        def counted():
            return self.rfile.read(self.rfile.read(1)[0])

        counted()
        self.wfile.write(b"\x05\x02")
        allowed = (self.rfile.read(1), counted(), counted()) == (b"\x01", b"me", b"p@ss")
        self.wfile.write(b"\x01\x00" if allowed else b"\x01\x01")
        if not allowed:
            return None
        port = int.from_bytes(self.rfile.read(10)[-2:])
        self.wfile.write(b"\x05\x00\x00\x01" + bytes(6))
        return port


@pytest.fixture
def proxy(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setattr("inspector.sources.http.client._PAUSES", (0, 0))
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads, server.ports, server.address = True, set(), f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("variable", "scheme"), [("HTTPS_PROXY", "http://"), ("https_proxy", ""), ("ALL_PROXY", "socks5://")]
)
def test_tls_through_a_proxy_with_a_login(secure_hub, proxy, monkeypatch, variable, scheme):
    monkeypatch.setenv(variable, f"{scheme}me:p%40ss@{proxy.address}")
    assert_same(inspector.open("owner/model")["w"].torch(), WEIGHT)
    assert len(proxy.ports) == 2
    monkeypatch.setenv(variable, f"{scheme}me:SECRET@{proxy.address}")
    with pytest.raises(errors.NetworkError, match="proxy") as raised:
        inspector.open("owner/model")
    assert "SECRET" not in str(raised.value)


def test_a_whole_shard_comes_through_socks_too(hub, publish, proxy, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://me:p%40ss@{proxy.address}")
    tensor = inspector.open(publish(FILES))["w"]
    tensor.keep_offline()
    hub.requests.clear()
    assert_same(tensor.torch(), WEIGHT)
    assert not hub.requests


@pytest.mark.parametrize("exempt", ["127.0.0.1", "*", "example.org, 127.0.0.1"])
def test_no_proxy_is_honoured(publish, proxy, monkeypatch, exempt):
    monkeypatch.setenv("ALL_PROXY", f"socks5://me:p%40ss@{proxy.address}")
    monkeypatch.setenv("NO_PROXY", exempt)
    assert (len(inspector.open(publish(FILES))), proxy.ports) == (1, set())


@pytest.mark.parametrize("address", ["ftp://me:SECRET@127.0.0.1", "socks9://127.0.0.1", "http://me:SECRET@127.0.0.1:x"])
def test_a_malformed_proxy(publish, proxy, monkeypatch, address):
    monkeypatch.setenv("HTTP_PROXY", address)
    with pytest.raises(errors.UsageError, match="HTTP_PROXY or ALL_PROXY is malformed") as raised:
        inspector.open(publish(FILES))
    assert "SECRET" not in str(raised.value)


def test_an_unreadable_certificate_file(secure_hub, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    with pytest.raises(errors.UsageError, match="SSL_CERT_FILE"):
        inspector.open("owner/model")


def test_handshakes_with_the_systems_trust_store_run_side_by_side(secure_hub, monkeypatch, tmp_path):
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    monkeypatch.setattr(transport, "_SYSTEM_VERIFIES", True)
    with pytest.raises(errors.NetworkError, match="certificate is not trusted"):
        inspector.open("owner/model")

    # These two stand in for the system, which gives its answer only once two handshakes wait for one.
    @contextmanager
    def trusting(context):
        context.load_verify_locations(tmp_path / "ca.pem")
        yield

    both, met = threading.Barrier(2, timeout=20), threading.local()

    def verify(*arguments, **options):
        if not hasattr(met, "number"):
            met.number = both.wait()

    monkeypatch.setattr(import_module("truststore._api"), "_configure_context", trusting)
    monkeypatch.setattr(import_module("truststore._api"), "_verify_peercerts", verify)
    assert list(inspector.Job().map(lambda name: len(inspector.open(name)), ["owner/model"] * 2, 2)) == [1, 1]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_url_that_changes_with_only_its_date_to_show_it(ranges):
    content, days = save({"w": WEIGHT[:30]}), [1]

    def reply(head):
        status, body = "200 OK", content
        if ranges:
            first, last = map(int, re.search(r"bytes=(\d+)-(\d+)", head).groups())
            body = content[first : last + 1]
            status = f"206 Partial\r\nContent-Range: bytes {first}-{first + len(body) - 1}/{len(content)}"
        date = f"Last-Modified: Mon, 0{days[-1]} Jun 2026 10:00:00 GMT"
        days.append(2)
        return f"HTTP/1.0 {status}\r\n{date}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body

    with serving(reply) as address, pytest.raises(errors.ChangedError, match="changed on the server"):
        inspector.open(f"http://{address}", raw=True)["w"].numpy()
