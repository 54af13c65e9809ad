import pytest

from inspector.errors import SourceError
from inspector.sources.address import HubAddress, UrlAddress, parse

ENDPOINT = "https://mirror.example"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpt2", HubAddress("gpt2")),
        ("gpt2@v1", HubAddress("gpt2", revision="v1")),
        (' "a/b" \n', HubAddress("a/b")),
        ("a/b/", HubAddress("a/b")),
        ("a/b@refs/pr/3/sub/m.bin", HubAddress("a/b", "model", "refs/pr/3", "sub/m.bin")),
        ("a/b/unet", HubAddress("a/b", path="unet")),
        ("hf://datasets/a/b@dev/x y.pt", HubAddress("a/b", "dataset", "dev", "x y.pt")),
        ("huggingface.co/gpt2", HubAddress("gpt2")),
        ("https://huggingface.co/gpt2/tree/main", HubAddress("gpt2", revision="main")),
        ("https://hf.co/a/b/discussions/4", HubAddress("a/b")),
        ("https://huggingface.co/a/b?library=transformers#usage", HubAddress("a/b")),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F1/vae", HubAddress("a/b", "model", "refs/pr/1", "vae")),
        ("https://huggingface.co/a/b/blob/main/x%20y.gguf", HubAddress("a/b", "model", "main", "x y.gguf")),
        ("www.huggingface.co/spaces/a/b/resolve/v2/m.pt?download=true", HubAddress("a/b", "space", "v2", "m.pt")),
        (f"{ENDPOINT}/a/b/resolve/main/m.pt", HubAddress("a/b", "model", "main", "m.pt")),
        ("a/b:Q4_K_M", HubAddress("a/b", quant="Q4_K_M")),
        ("a/b@v2:UD-Q4_K_XL", HubAddress("a/b", revision="v2", quant="UD-Q4_K_XL")),
        ("hf.co/a/b:q8_0", HubAddress("a/b", quant="q8_0")),
        ("a/b/run:1/m.pt", HubAddress("a/b", path="run:1/m.pt")),
        ("https://huggingface.co/a/b?show_file_info=q%2Fm.gguf", HubAddress("a/b", path="q/m.gguf")),
        ("hf.co/a/b/tree/v2/q?show_file_info=q/m.gguf", HubAddress("a/b", "model", "v2", "q/m.gguf")),
        ("a/b?show_file_info=m.gguf", HubAddress("a/b", path="m.gguf")),
        ("hf://buckets/a/b/run@3/m.pt", HubAddress("a/b", "bucket", None, "run@3/m.pt")),
        ("https://huggingface.co/buckets/a/b", HubAddress("a/b", "bucket")),
        ("https://huggingface.co/buckets/a/b/tree/run/x", HubAddress("a/b", "bucket", None, "run/x")),
        (f"{ENDPOINT}/buckets/a/b/resolve/run%2Fm.pt", HubAddress("a/b", "bucket", None, "run/m.pt")),
        ("https://huggingface.co.example/a/b", UrlAddress("https://huggingface.co.example/a/b")),
    ],
)
def test_forms(text, expected):
    assert parse(text, endpoint=ENDPOINT, public=False) == expected


def test_a_local_path_wins_except_in_public(tmp_path, monkeypatch):
    (tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for text in ("a/b", "~/a/b", (tmp_path / "a/b").as_uri()):
        assert parse(text, endpoint=ENDPOINT, public=False).resolve() == tmp_path / "a/b"
    assert parse("a/b", endpoint=ENDPOINT, public=True) == HubAddress("a/b")


@pytest.mark.parametrize(
    "text",
    [
        "/etc/hostname",
        "file:///etc",
        "~",
        "http://127.0.0.1:1/x",
        "a/b/../../c",
        "../x",
        "a/b@..",
        "a/b?show_file_info=../c",
        "hf://buckets/a/b/../c",
    ],
)
def test_a_public_server_refuses_paths_and_foreign_urls(text):
    with pytest.raises(SourceError, match="public server"):
        parse(text, endpoint=ENDPOINT, public=True)
