"""The public server, as scripts and agents meet it."""

import ast
import asyncio
import json
import os
import re
import threading
import time

import httpx
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError

from inspector.core.job import Job
from inspector.errors import QuotaError
from inspector.web.files import Files
from inspector.web.gate import HEAVY_BYTES, Gate
from inspector.web.settings import Limits, Settings
from inspector.web.visitor import Visitors
from inspector.web.wording import for_the_page
from tests.appserver import running_app
from tests.helpers import ROOT, model_files, randn, write
from tests.web.browser.steps import wait_until

TOOLS = {"list_tensors", "tensor_stats", "check", "scan", "diff"}


@pytest.fixture(scope="module")
def server(hub_server, tmp_path_factory):
    home = tmp_path_factory.mktemp("public")
    write(home / "gradio/weight-inspector-exports/old/x/.left.partial", b"from a server that was killed")
    limits = {"INSPECTOR_JOB_BYTES": "5MB", "INSPECTOR_UPLOAD_BYTES": "100KB"}
    with running_app(
        home, HF_ENDPOINT=hub_server.endpoint, INSPECTOR_PUBLIC=1, HF_TOKEN="hf_alice", **limits
    ) as process:
        process.home = home
        yield process


@pytest.fixture
def client(server):
    opened = []

    def connect(token=None):
        opened.append(
            Client(server.url, verbose=False, analytics_enabled=False, headers={"X-HF-Token": token} if token else None)
        )
        return opened[-1]

    yield connect
    for each in opened:
        each.close()


def test_it_starts_clean(server):
    assert not list((server.home / "gradio").rglob("*.partial"))


def test_the_api_returns_the_clis_json_in_pages(client, run):
    api = client()
    assert set(api.view_api(return_format="dict")["named_endpoints"]) == {f"/{tool}" for tool in TOOLS}
    assert (
        api.predict("demo", "model.norm.weight", api_name="/tensor_stats")
        == run("show", "demo", "model.norm.weight", "--json").json
    )
    first = api.predict("demo", "mlp", limit=10, api_name="/list_tensors")
    rest = api.predict("demo", "mlp", offset=first["next_offset"], api_name="/list_tensors")
    assert (first["tensors"] + rest["tensors"], rest["next_offset"]) == (
        run("ls", "demo", "mlp", "--json").json["tensors"],
        None,
    )
    assert (
        api.predict("demo-damaged", "", "", api_name="/scan")["findings"]
        == run("scan", "demo-damaged", "--json").json["findings"]
    )
    assert api.predict("demo", api_name="/check") == run("check", "demo", "--json").json
    assert api.predict("demo", "demo-damaged", limit=1, api_name="/diff")["differs"]


def test_a_callers_token_and_results_are_theirs_alone(client, publish, server):
    files = model_files({"w": randn(100, 100)})
    gated, open_to_all = publish(files, gated=True, readers=("alice",)), publish(files)
    assert client("hf_alice").predict(gated, "w", api_name="/tensor_stats")["stats"]["count"] == 10_000
    for token in (None, "hf_bob"):
        with pytest.raises(AppError, match="is gated"):
            client(token).predict(gated, "w", api_name="/tensor_stats")
    first, second = (client().predict(open_to_all, "w", api_name="/tensor_stats")["bytes_read"] for _ in range(2))
    assert first == second
    assert "hf_" not in server.log.read_text()


def test_paths_and_foreign_urls_are_refused_unseen(client, hub, tmp_path):
    real, api = write(tmp_path / "model.safetensors", {"w": randn(2)}), client()
    paths = (str(real), real.as_uri(), str(tmp_path / "absent"), "upload:../x")
    for source in (*paths, f"{hub.cdn}/plain/x", "s3://runs/x"):
        for arguments, name in (
            ((source, ""), "/list_tensors"),
            ((source, "w"), "/tensor_stats"),
            ((source,), "/check"),
            ((source,), "/scan"),
            (("demo", source), "/diff"),
        ):
            with pytest.raises(AppError, match=r"public server|upload is gone") as raised:
                api.predict(*arguments, api_name=name)
            assert str(tmp_path) not in str(raised.value)
    assert hub.requests == []


def test_gradios_own_routes_serve_and_fetch_nothing(server, hub):
    secret = write(server.home / "gradio/abc/secret.txt", b"x")
    for route in (f"file={secret}", f"file={hub.cdn}/x", f"proxy={hub.cdn}/x", "deep_link?session_hash=x"):
        assert httpx.get(f"{server.url}gradio_api/{route}").status_code == 403
    for path in (f"{hub.cdn}/plain/x", str(server.log)):
        event = {"data": [[{"path": path, "meta": {"_type": "gradio.FileData"}}]], "fn_index": 1, "session_hash": "x"}
        assert httpx.post(f"{server.url}gradio_api/queue/join", json=event).status_code == 403
    assert hub.requests == []
    refused = httpx.post(f"{server.url}gradio_api/upload", files={"files": ("m.pt", bytes(200_000))})
    assert (refused.status_code, "weight-inspector info" in refused.text) == (413, True)


def test_a_route_that_is_not_listed_is_closed(server):
    for route in ("gradio_api/new-in-next-release", "gradio_api/runs", "gradio_api/vibe-code", "monitoring", "docs"):
        assert {httpx.request(verb, server.url + route).status_code for verb in ("GET", "POST")} == {403}
    for route in ("", "config", "theme.css", "gradio_api/info", "gradio_api/openapi.json", "gradio_api/mcp/schema"):
        assert httpx.get(server.url + route).status_code == 200


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("list_tensors", {"data": ["demo"]}),
        ("scan", {"data": ["demo", "norm"]}),
        ("diff", {"data": ["demo", "demo"]}),
        ("v2/scan", {"source": "demo"}),
    ],
)
def test_optional_arguments_are_optional_over_plain_http(server, route, body):
    url = f"{server.url}gradio_api/call/{route}"
    events = httpx.get(f"{url}/{httpx.post(url, json=body).json()['event_id']}", timeout=60).text
    (reply,) = json.loads(events.partition("event: complete\ndata: ")[2])
    assert (reply["total"] > 0, reply["next_offset"]) == (True, None)


@pytest.mark.parametrize(
    ("public", "unused", "unheard", "leaving", "ended"),
    [
        (1, 3000, 500, 0, 0),
        (1, 3700, 0, 0, 1),
        (1, 700, 700, 0, 1),
        (0, 7200, 7200, 0, 0),
        (0, 5, 5, 1, 0),
        (0, 20, 20, 1, 1),
    ],
)
def test_when_a_visit_ends(public, unused, unheard, leaving, ended):
    visitors = Visitors(Settings.from_environment("0.0.0.0" if public else None))
    visitor = visitors.get("key")
    upload = write(visitor.new_upload() / "m.pt", b"x")
    visitors.hear("key", leaving)
    visitor.last_used -= unused
    visitor.last_heard -= unheard
    visitors.end_visits()
    assert (visitors.hear("key", False), upload.exists()) == (not ended, not ended)


def test_no_message_on_the_page_names_a_flag_or_a_verb():
    never_on_the_page = ("cli", "cluster", "render", "web", "atomic.py", "origin.py", "forward.py", "weights.py")
    never_on_the_page += ("rules.py", "look.py", "convert")
    excused = (
        "record with --tokens",
        "llama-debug --save-logits",
        "trace record MODEL",
        "--embeddings",
        "A public server keeps no shards",
    )
    for path in (ROOT / "inspector").rglob("*.py"):
        if path.name == "mending.py" or not set(path.relative_to(ROOT).parts) & set(never_on_the_page):
            tree = ast.parse(path.read_text())
            docstrings = [node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)]
            for node in ast.walk(tree):
                if isinstance(node, ast.Constant) and node not in docstrings:
                    text = for_the_page(str(node.value))
                    assert not re.search(r" --[a-z]|`(ls|show|scan|diff|cache info)`", text) or any(
                        each in text for each in excused
                    ), path


def test_past_a_limit_the_answer_is_quick_and_gives_the_command(client, publish, hub):
    repo = publish(model_files({"w": randn(2000, 1000)}))
    with pytest.raises(AppError, match=f"limit for a job is 5.0 MB.*weight-inspector scan {repo}"):
        client().predict(repo, api_name="/scan")
    assert hub.sent < 100_000
    assert client().predict(repo, budget="1MB", api_name="/scan")["coverage"] < 1


def test_a_rate_limit_fails_one_job_only(client, publish, hub):
    repo, api = publish(model_files({"w": randn(2)})), client("hf_bob")
    hub.api_faults = [(429, {"Retry-After": "200"})]
    with pytest.raises(AppError, match="rate limit"):
        api.predict(repo, api_name="/list_tensors")
    assert api.predict(repo, api_name="/list_tensors")["total"] == 1


def test_the_same_tools_over_mcp(server, publish):
    from mcp import ClientSession
    from mcp.client.streamable_http import streamable_http_client

    gated = publish(model_files({"secret_weight": randn(2)}), gated=True, readers=("bob",))

    async def session():
        async with (
            httpx.AsyncClient(headers={"X-HF-Token": "hf_bob"}, timeout=60) as http,
            streamable_http_client(f"{server.url}gradio_api/mcp/", http_client=http) as (read, send, _),
            ClientSession(read, send) as agent,
        ):
            await agent.initialize()
            refused = await agent.call_tool("check", {"source": "gs://runs/x"})
            return (await agent.list_tools()).tools, refused, await agent.call_tool("list_tensors", {"source": gated})

    outcome = []
    # Playwright may have left an event loop running on this thread.
    thread = threading.Thread(target=lambda: outcome.extend(asyncio.run(session())))
    thread.start()
    thread.join()
    tools, refused, listed = outcome
    assert refused.isError
    assert "public server" in refused.content[0].text
    assert {tool.name for tool in tools} == TOOLS
    assert [each["name"] for each in json.loads(listed.content[0].text)["tensors"]] == ["secret_weight"]


def test_heavy_jobs_queue_and_light_ones_pass():
    gate, holder, started = Gate(Limits(heavy_jobs=1, queue=1, jobs_a_visitor=1)), Job(), []

    def heavy(owner, job):
        with gate.admitted(owner, job), job.phase("", HEAVY_BYTES + 1):
            started.append(owner)

    with gate.admitted("first", holder), holder.phase("", HEAVY_BYTES + 1):
        waiter = threading.Thread(target=heavy, args=("second", waiting := Job()))
        waiter.start()
        wait_until(lambda: waiting.progress)
        with gate.admitted("light", light := Job()), light.phase("", 1000):
            assert started == []
        for owner, message in (("third", "queue for large jobs is full"), ("first", "1 job at a time")):
            with pytest.raises(QuotaError, match=message):
                heavy(owner, Job())
    waiter.join()
    assert started == ["second"]


def test_files_have_a_quota_and_expire(monkeypatch):
    monkeypatch.setenv("INSPECTOR_DISK_BYTES", "1KB")
    files = Files(Settings.from_environment("0.0.0.0"))
    old, new = (write(files.exports.new_path(name), bytes(400)) for name in ("old", "new"))
    with pytest.raises(QuotaError, match="quota is full"):
        files.make_room(300, "export")
    os.utime(old, (0, time.time() - 7200))
    files.expire()
    files.make_room(300, "export")
    assert (old.exists(), new.exists()) == (False, True)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_fails_clearly_and_leaves_nothing(tmp_path, monkeypatch, run):
    def onto_a_full_disk(path, mode):
        path.touch()
        return open("/dev/full", "wb")

    monkeypatch.setattr("pathlib.Path.open", onto_a_full_disk)
    outcome = run("export", "demo", "model.embed_tokens.weight", "-o", tmp_path / "w.safetensors")
    assert (outcome.status, "No space left" in outcome.err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    ("host", "variables", "public"),
    [
        (None, {}, False),
        ("::1", {}, False),
        ("0.0.0.0", {}, True),
        (None, {"SPACE_ID": "a/b"}, True),
        ("0.0.0.0", {"INSPECTOR_PUBLIC": "0"}, False),
    ],
)
def test_when_a_server_is_public(monkeypatch, host, variables, public):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = Settings.from_environment(host)
    assert (settings.public, settings.limits.job_bytes is not None, settings.oauth) == (public, public, False)
