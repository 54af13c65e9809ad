"""A Hub on loopback: the API on one port, a CDN with signed links on another. Tests and benchmarks share it."""

import base64
import hashlib
import json
import os
import re
import socket
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

API = re.compile(
    r"/api/(?:models|datasets)/(?P<repo>[^/]+(?:/[^/]+)?)(?:/(?P<verb>revision|preupload|commit)/(?P<rev>[^/]+))?"
)
RESOLVE = re.compile(r"/(?:datasets/)?(?P<repo>[^/]+(?:/[^/]+)?)/resolve/(?P<rev>[^/]+)/(?P<path>.+)")
TREE = re.compile(
    r"/api/(?:models/(?P<repo>[^/]+/[^/]+)/tree/(?P<rev>[^/]+)|buckets/(?P<bucket>[^/]+/[^/]+)/tree)(?:/(?P<folder>.+))?"
)
REVISIONS = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)/(?:refs|commits/(?P<rev>[^/]+))")
BUCKET_FILE = re.compile(r"/buckets/(?P<bucket>[^/]+/[^/]+)/resolve/(?P<path>.+)")
PAGE = 1000
COMMITS_PAGE = 50
PIECE = 256 << 10


@dataclass
class Repo:
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)
    gated: bool = False
    private: bool = False
    readers: tuple = ()
    card: dict = field(default_factory=dict)
    log: list = field(default_factory=list)
    tags: dict = field(default_factory=dict)


@dataclass
class Request:
    kind: str
    path: str
    range: str | None
    token: str | None
    connection: tuple
    sent: int = 0
    started: float = field(default_factory=time.monotonic)
    ended: float = 0.0


def size_of(content):
    return content.stat().st_size if isinstance(content, Path) else len(content)


def digest_of(content):
    if isinstance(content, Path):
        content = content.read_bytes() if size_of(content) < 1 << 24 else str(content).encode()
    return hashlib.sha256(content).hexdigest()


class FakeHub:
    def __init__(self, tls=None):
        self.repos = {}
        self.digests = {}
        self.users = {"hf_alice": "alice", "hf_bob": "bob"}
        self.uploads = []
        self._pace_lock = threading.Lock()
        self._link_free_at = 0.0
        self.reset()
        self._servers = [Server(("127.0.0.1", 0), type("Bound", (Handler,), {"hub": self})) for _ in range(2)]
        scheme = "https" if tls else "http"
        self.endpoint, self.cdn = (f"{scheme}://127.0.0.1:{server.server_port}" for server in self._servers)
        for server in self._servers:
            server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self):
        self.requests = []
        self.faults = []
        """What happens to the next requests for file bytes: a status, "drop", "shift" or "expire"."""
        self.api_faults = []
        self.outage = {}
        """From a kind of request ("api", "resolve", "cdn") to what all of them meet: a status, "drop" or "hang"."""
        self.latency = 0.0
        self.connection_rate = self.link_rate = None
        self.ignore_range = self.mirror = False
        self.masked_hashes = False
        self.moved_to = None
        """Another Hub's endpoint, to which every request is redirected with 308."""
        self.epoch = 0

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def add(self, name, files, revision="main", title="Upload", **options):
        """`files` is a folder, or maps paths to bytes or local files. Returns the commit."""
        if isinstance(files, Path):
            files = {path.relative_to(files).as_posix(): path for path in files.rglob("*") if path.is_file()}
        repo = self.repos.setdefault(name, Repo(**options))
        commit = os.urandom(20).hex()
        repo.commits[commit], repo.refs[revision] = dict(files), commit
        repo.log.append((revision, {"id": commit, "title": title}))
        self.digests.update({(commit, path): digest_of(content) for path, content in files.items()})
        return commit

    def seen(self, kind, path=""):
        return [request for request in self.requests if request.kind == kind and path in request.path]

    @property
    def sent(self):
        return sum(request.sent for request in self.requests)

    def pace(self, nbytes, started, sent):
        due = started + (sent + nbytes) / self.connection_rate if self.connection_rate else 0
        if self.link_rate:
            with self._pace_lock:
                # A few milliseconds of credit stand in for a switch's buffer.
                self._link_free_at = max(self._link_free_at, time.monotonic() - 0.02) + nbytes / self.link_rate
                due = max(due, self._link_free_at)
        if (wait := due - time.monotonic()) > 0:
            time.sleep(wait)


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False

    def handle_error(self, request, client_address):
        pass  # Clients hang up on purpose.


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    hub: FakeHub

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        kind = (
            "api" if url.path.startswith("/api/") else "cdn" if url.path.startswith(("/cdn/", "/plain/")) else "resolve"
        )
        self.record = Request(kind, unquote(url.path), self.headers.get("Range"), token, self.client_address)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.hub.requests.append(self.record)
        time.sleep(self.hub.latency)
        if outage := self.hub.outage.get(kind):
            return self.fail(outage)
        if kind == "cdn":
            return self.cdn(url)
        if self.hub.moved_to:
            return self.reply(308, {"Location": self.hub.moved_to + self.path})
        if token and token not in self.hub.users:
            return self.reply(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if kind == "api" and self.hub.api_faults:
            return self.reply(*self.hub.api_faults.pop(0))
        if url.path == "/api/whoami-v2":
            return self.json({"name": self.hub.users[token], "type": "user"}) if token else self.reply(401)
        if url.path == "/api/repos/create":
            return self.create()
        routes = (TREE, REVISIONS, API) if kind == "api" else (BUCKET_FILE, RESOLVE)
        match = next(filter(None, (route.fullmatch(url.path) for route in routes)), None)
        return self.repo(match, self.hub.users.get(token)) if match else self.reply(404)

    do_HEAD = do_POST = do_GET

    def fail(self, outage):
        if isinstance(outage, int):
            return self.reply(outage, {"X-Error-Message": "Out of order"})
        if outage == "hang":
            self.rfile.read(1)  # Until the client hangs up.
        self.close_connection = True
        return None

    def create(self):
        asked, user = json.loads(self.body), self.hub.users.get(self.record.token)
        name = f"{asked['organization']}/{asked['name']}"
        if asked["organization"] != user:
            return self.reply(403)
        if name not in self.hub.repos:
            self.hub.add(
                name, {}, private=asked.get("private") or asked.get("visibility") == "private", readers=(user,)
            )
        return self.json({"url": f"{self.hub.endpoint}/datasets/{name}"})

    def repo(self, match, user):
        """A bucket is served as the `main` of the repo of that name."""
        fields = match.groupdict()
        name, revision = fields.get("bucket") or fields["repo"], unquote(fields.get("rev") or "main")
        repo = self.hub.repos.get(name)
        if not repo or (repo.private and user not in repo.readers):
            return self.reply(404 if user else 401, {"X-Error-Code": "RepoNotFound"})
        if match.re is REVISIONS and not fields["rev"]:
            branches = [{"name": ref, "ref": f"refs/heads/{ref}", "targetCommit": at} for ref, at in repo.refs.items()]
            # The worst case: an annotated tag that is listed with its own hash.
            tags = [{"name": tag, "ref": f"refs/tags/{tag}", "targetCommit": at[::-1]} for tag, at in repo.tags.items()]
            return self.json({"branches": branches, "tags": tags, "converts": []})
        if match.re is REVISIONS:
            return self.commits([commit for branch, commit in reversed(repo.log) if branch == revision])
        commit = (repo.tags | repo.refs).get(revision, revision)
        if commit not in repo.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if self.command == "POST":
            return self.upload(name, match["verb"], user)
        if match.re is TREE:
            return self.tree(commit, repo.commits[commit], unquote(match["folder"] or ""))
        if self.record.kind == "api":
            return self.describe(name, repo, commit)
        if repo.gated and user not in repo.readers:
            return self.reply(403 if user else 401, {"X-Error-Code": "GatedRepo"})
        path = unquote(match["path"])
        if path not in repo.commits[commit]:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        content, etag = repo.commits[commit][path], f'"{self.hub.digests[commit, path]}"'
        if self.hub.mirror or path.endswith(".json"):
            return self.serve(content, {"ETag": etag, "X-Repo-Commit": commit}, faulty=not path.endswith(".json"))
        signature = f"epoch={self.hub.epoch}&range={quote(self.record.range or '')}&Signature=SECRET"
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": etag, "X-Linked-Size": size_of(content)}
        location = f"{self.hub.cdn}/cdn/{quote(name, safe='')}/{commit}/{quote(path)}?{signature}"
        return self.reply(302, {**headers, "Location": location})

    def commits(self, log):
        url = urlsplit(self.path)
        page = int(parse_qs(url.query).get("p", [0])[0])
        details = {"authors": [], "date": "2025-01-01T00:00:00.000Z", "message": ""}
        items = [each | details for each in log[page * COMMITS_PAGE :][:COMMITS_PAGE]]
        following = {"Link": f'<{self.hub.endpoint}{url.path}?p={page + 1}>; rel="next"'}
        self.reply(200, following if (page + 1) * COMMITS_PAGE < len(log) else {}, json.dumps(items).encode())

    def describe(self, name, repo, commit):
        files = repo.commits[commit]
        siblings = [{"rfilename": path} for path in files]
        for sibling, (path, content) in zip(siblings, files.items(), strict=True):
            if not self.hub.mirror:
                sibling["size"] = size = size_of(content)
                sibling["lfs"] = {"size": size, "sha256": self.digest(commit, path), "pointerSize": 130}
        flags = {"gated": repo.gated and "manual", "private": repo.private}
        self.json({"id": name, "sha": commit, "siblings": siblings[:PAGE], "cardData": repo.card, **flags})

    def digest(self, commit, path):
        return "*" * 64 if self.hub.masked_hashes else self.hub.digests[commit, path]

    def tree(self, commit, files, folder):
        url = urlsplit(self.path)
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        items = [
            {"type": "file", "path": path, "size": size_of(content), "lfs": {"oid": self.digest(commit, path)}}
            for path, content in files.items()
            if path.startswith(folder)
        ]
        following = f'<{self.hub.endpoint}{url.path}?recursive=true&cursor={start + PAGE}>; rel="next"'
        headers = {"Link": following} if start + PAGE < len(items) else {}
        self.reply(200, headers, json.dumps(items[start : start + PAGE]).encode())

    def upload(self, name, verb, user):
        if user != name.split("/")[0]:
            return self.reply(403)
        if verb == "preupload":
            files = json.loads(self.body)["files"]
            return self.json({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                self.hub.uploads.append((name, user, line["value"]["path"], base64.b64decode(line["value"]["content"])))
        return self.json({"commitUrl": f"{self.hub.endpoint}/datasets/{name}/commit/{'1' * 40}", "commitOid": "1" * 40})

    def cdn(self, url):
        """`/plain/` serves the same files as any web server would, with no signature."""
        _, area, name, commit, path = (unquote(part) for part in url.path.split("/", 4))
        query = parse_qs(url.query, keep_blank_values=True)
        if area == "cdn" and (
            query["epoch"] != [str(self.hub.epoch)] or query["range"][0] not in ("", self.record.range)
        ):
            return self.reply(403)
        content = self.hub.repos[name].commits[commit].get(path)
        if content is None:
            return self.reply(404)
        return self.serve(content, {"ETag": f'"{self.hub.digests[commit, path]}"'})

    def serve(self, content, headers, faulty=True):
        fault = self.hub.faults.pop(0) if faulty and self.hub.faults else None
        if fault == "expire":
            self.hub.epoch += 1
            return self.reply(403)
        if isinstance(fault, int):
            return self.reply(fault)
        size, status = size_of(content), 200
        start, stop = 0, size
        if self.record.range and not self.hub.ignore_range:
            first, last = self.record.range.removeprefix("bytes=").split("-")
            start, stop, status = int(first) + (fault == "shift"), min(int(last or size) + 1, size), 206
            if start >= size:
                return self.reply(416, {"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self.start(status, headers, stop - start)
        if self.command != "HEAD":
            self.send_body(content, start, (start + stop) // 2 if fault == "drop" else stop)
        if fault == "drop":
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)
        return None

    def send_body(self, content, start, stop):
        started = time.monotonic()
        piece = min(PIECE, int((self.hub.connection_rate or 1e9) / 20))
        with open(content if isinstance(content, Path) else os.devnull, "rb") as file:
            for offset in range(start, stop, piece):
                length = min(piece, stop - offset)
                self.hub.pace(length, started, offset - start)
                self.record.sent += length
                if isinstance(content, Path):
                    self.connection.sendfile(file, offset, length)
                else:
                    self.wfile.write(memoryview(content)[offset : offset + length])
        self.record.ended = time.monotonic()

    def start(self, status, headers, length):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": length}.items():
            self.send_header(key, str(value))
        self.end_headers()

    def reply(self, status, headers=None, body=b""):
        self.start(status, headers or {}, len(body))
        if self.command != "HEAD":
            self.record.sent += len(body)
            self.wfile.write(body)

    def json(self, content):
        self.reply(200, {"Content-Type": "application/json"}, json.dumps(content).encode())
