"""`make space`, with the real `hf` program against a stand-in for the Hub's upload routes."""

import base64
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from tests.helpers import ROOT, write


class Uploads(BaseHTTPRequestHandler):
    """As the Hub does, it takes a binary file only through LFS."""

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        body, hub = self.rfile.read(int(self.headers.get("Content-Length", 0))), f"http://{self.headers['Host']}"
        reply = {"url": f"{hub}/spaces/owner/app", "id": "owner/app", "sha": "0" * 40}
        if "/tree/" in self.path:
            reply = []
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            modes = ["lfs" if b"\0" in base64.b64decode(file["sample"]) else "regular" for file in files]
            reply = {
                "files": [
                    file | {"uploadMode": mode, "shouldIgnore": False} for file, mode in zip(files, modes, strict=True)
                ]
            }
        elif self.path.endswith("/objects/batch"):
            reply = {"objects": json.loads(body)["objects"]}
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    write(self.server.space / line["value"]["path"], base64.b64decode(line["value"]["content"]))
            reply = {"commitUrl": f"{hub}/spaces/owner/app/commit/{'1' * 40}", "commitOid": "1" * 40}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_GET


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("sdk", ["docker", "gradio"])
def test_what_is_uploaded_is_a_whole_space(tmp_path, monkeypatch, sdk):
    with ThreadingHTTPServer(("127.0.0.1", 0), Uploads) as hub:
        hub.space = space = tmp_path / "space"
        threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        for name in ("HF_TOKEN", "HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_UPDATE_CHECK"):
            monkeypatch.setenv(name, "1")
        settings = [
            "SPACE=owner/app",
            f"SDK={sdk}",
            f"STAGE={tmp_path / 'stage'}",
            f"BIN={Path(sys.executable).parent}",
        ]
        subprocess.run(["make", "--old-file=.venv/.app", "space", *settings], cwd=ROOT, check=True)
        hub.shutdown()
    card = yaml.safe_load((space / "README.md").read_text().split("---")[1])
    assert (card["sdk"], card["python_version"], card["hf_oauth"]) == (sdk, "3.11", True)
    assert f"gradio[oauth]=={card['sdk_version']}" in (space / "requirements.txt").read_text().split()
    sources = [path for path in (ROOT / "inspector").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    for path in (*sources, ROOT / "app.py", ROOT / "Dockerfile", ROOT / "pyproject.toml"):
        assert (space / path.relative_to(ROOT)).read_bytes() == path.read_bytes()
    assert not (space / "tests").exists()
