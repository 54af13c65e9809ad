import json
import os
import secrets
import threading
from dataclasses import dataclass

import pytest
from huggingface_hub import constants
from hypothesis import HealthCheck, settings

from inspector import cli
from inspector.models.authority import Transformers
from tests.fakehub import FakeHub

settings.register_profile(
    "quick", max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Set on import, so that it holds for fixtures of any scope and for child processes: no test sees the developer's cloud
# credentials, or asks a machine's metadata service for any.
for variable in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "STORAGE_EMULATOR_"))]:
    del os.environ[variable]
os.environ.update(INSPECTOR_NO_INSTANCE_METADATA="1", AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
for variable in (
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "BOTO_CONFIG",
    "CLOUDSDK_CONFIG",
    "AZURE_CONFIG_DIR",
):
    os.environ[variable] = os.devnull


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("hub") and not os.environ.get("INSPECTOR_TEST_HUB"):
            item.add_marker(pytest.mark.skip(reason="reads the real Hub; set INSPECTOR_TEST_HUB=1"))
        if item.get_closest_marker("journey") and not os.environ.get("INSPECTOR_TEST_BROWSER"):
            item.add_marker(pytest.mark.skip(reason="a long visit in the browser; set INSPECTOR_TEST_BROWSER=1"))


@pytest.fixture(scope="session")
def hub_server():
    server = FakeHub()
    # Before any test or child process starts, so that none can reach a real cloud.
    for name in ("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT"):
        os.environ[name] = server.endpoint
    yield server
    server.close()


@pytest.fixture(autouse=True)
def isolated(request, tmp_path_factory, monkeypatch, hub_server):
    """No test sees the developer's token or caches, and only those marked `hub` can reach the real Hub."""
    home = tmp_path_factory.mktemp("home")
    for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_ASSETS_CACHE", "INSPECTOR_PUBLIC"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HF_HUB_CACHE": "hub", "HF_ASSETS_CACHE": "assets", "HF_TOKEN_PATH": "token"}.items():
        monkeypatch.setattr(constants, name, str(home / value))
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(home / "assets"))
    monkeypatch.setattr("huggingface_hub.utils._cache_manager.HF_HUB_CACHE", str(home / "hub"), raising=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(home / "gradio"))
    monkeypatch.setenv("INSPECTOR_DEBUG", "1")
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setenv("HF_ENDPOINT", hub_server.endpoint)
    return home


@pytest.fixture(scope="session")
def lasting_transformers():
    with Transformers() as owner:
        yield owner, threading.Lock()


@pytest.fixture(autouse=True)
def one_transformers_child(request, monkeypatch, lasting_transformers):
    """The real child answers, but is not started anew for each test, which takes it five seconds."""
    (owner, lock), exchange = lasting_transformers, Transformers._exchange

    def shared(self, question, job):
        with lock:
            return exchange(owner, question, job)

    if not request.node.get_closest_marker("own_child"):
        monkeypatch.setattr(Transformers, "_exchange", shared)


@pytest.fixture
def hub(hub_server):
    hub_server.reset()
    yield hub_server
    hub_server.reset()


@pytest.fixture
def publish(hub):
    """Put files on the fake Hub under a new name, and return that name."""

    def add(files, **options):
        name = f"owner/model-{secrets.token_hex(4)}"
        hub.add(name, files, **options)
        return name

    return add


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        assert self.out, self.err
        return json.loads(self.out, parse_constant=refuse)


@pytest.fixture
def run(capsys):
    def command(*arguments):
        capsys.readouterr()
        status = cli.run([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return command


@pytest.fixture(scope="session")
def real_file():
    """A whole file from the real Hub, kept between runs and apart from the cache that the product sees."""
    from huggingface_hub import hf_hub_download

    folder = os.path.join(os.path.expanduser("~"), ".cache", "weight-inspector-tests")
    return lambda repo, path: hf_hub_download(repo, path, cache_dir=folder)
