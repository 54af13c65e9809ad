"""The way to a server: directly or through the environment's proxy, and whose certificates are trusted."""

import os
import ssl
import sys
from functools import cache
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3

from inspector.errors import UsageError

_KEPT_CONNECTIONS = 64
_SYSTEM_VERIFIES = sys.platform in ("darwin", "win32")
# The proxy looks names up, as it does for huggingface_hub.
_PROXY_SCHEMES = {"socks": "socks5h", "socks5": "socks5h"}


def connections_to(scheme: str, host: str, port: int) -> urllib3.PoolManager:
    options: dict[str, Any] = {"maxsize": _KEPT_CONNECTIONS}
    if scheme == "https":
        options["ssl_context"] = _trusted_certificates()
    proxies = getproxies()
    address = proxies.get(scheme) or proxies.get("all")
    if not address or proxy_bypass(host) or proxy_bypass(f"{host}:{port}"):
        return urllib3.PoolManager(**options)
    try:
        return _through_proxy(urllib3.util.parse_url(address if "://" in address else f"http://{address}"), options)
    except ValueError:
        # The address may hold a password, so it is not quoted.
        raise UsageError(
            f"The proxy in {scheme.upper()}_PROXY or ALL_PROXY is malformed. "
            "Write it as http://HOST:PORT or socks5://HOST:PORT."
        ) from None


def login_header(login: str) -> str:
    """From the `user:password` of a URL."""
    return urllib3.make_headers(basic_auth=unquote(login, "latin-1"))["authorization"]


def _through_proxy(proxy: urllib3.util.Url, options: dict[str, Any]) -> urllib3.PoolManager:
    scheme, bare = proxy.scheme or "", proxy._replace(auth=None)
    if scheme.startswith("socks"):
        from urllib3.contrib.socks import SOCKSProxyManager

        user, _, password = map(unquote, (proxy.auth or "").partition(":"))
        url = bare._replace(scheme=_PROXY_SCHEMES.get(scheme, scheme)).url
        return SOCKSProxyManager(url, user or None, password or None, **options)
    headers = {"Proxy-Authorization": login_header(proxy.auth)} if proxy.auth else {}
    trusted = _trusted_certificates() if scheme == "https" else None
    return urllib3.ProxyManager(bare.url, proxy_headers=headers, proxy_ssl_context=trusted, **options)


@cache
def _trusted_certificates() -> ssl.SSLContext:
    """Loading them takes longer than a small request."""
    file, folder = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    if not file and not folder and (_SYSTEM_VERIFIES or not ssl.get_default_verify_paths().cafile):
        return _SystemTrust(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return ssl.create_default_context(cafile=file or None, capath=folder or None)
    except OSError:
        raise UsageError(f"No certificates can be read from SSL_CERT_FILE ({file}). Correct or unset it.") from None


class _SystemTrust(ssl.SSLContext):
    """A truststore context allows one handshake at a time, so each connection gets its own."""

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        return self._own_context().wrap_socket(*arguments, **options)

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self._own_context().wrap_bio(*arguments, **options)

    def _own_context(self) -> ssl.SSLContext:
        import truststore

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
