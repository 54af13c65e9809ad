"""The gate for releases: acceptances, thresholds, policies and Markdown."""

import csv
import json
from dataclasses import replace

import pytest
from rich.markdown import Markdown

import inspector
from inspector.errors import UsageError
from inspector.operations.policy import Acceptance
from inspector.render import check as rendering
from inspector.render import compare, health, markdown
from tests.helpers import DATA, ROOT, model_files, tiny_llama, write_all
from tests.surface import LOGITS
from tests.test_manual import blocks

NORM = "model.norm.weight"
UP = "model.layers.{}.mlp.up_proj.weight"


@pytest.fixture
def model(tmp_path):
    def make(name="model", without=(), changes=None):
        tensors, config = tiny_llama()
        tensors = {key: value for key, value in tensors.items() if key not in without}
        tensors |= {key: change(tensors[key]).contiguous() for key, change in (changes or {}).items()}
        return write_all(tmp_path / name, model_files(tensors, config))

    return make


def statuses(document):
    return {each["aspect"]: each["status"] for each in document["checked"]}


@pytest.mark.parametrize(("verb", "tone"), [("check", rendering.tone), ("scan", health.tone)])
def test_an_accepted_error_stays_listed_and_counts_for_nothing(run, model, verb, tone):
    folder = model(without=[NORM])
    assert run(verb, folder).status == 1
    done = run(verb, folder, "--accept", f"missing-tensor:{NORM}", "--fail-on", "warning", "--json")
    assert (done.status, done.json["passes"], statuses(done.json)["loading"]) == (0, True, "passed")
    assert [(each["check"], each["accepted"]) for each in done.json["findings"]] == [("missing-tensor", True)]
    assert not done.json["verdict"].startswith(("Healthy", "Loads"))
    assert done.json.get("loads") is None
    assert tone(getattr(inspector, verb)(folder, accept="missing-tensor")) != "good"


@pytest.mark.parametrize("fault", ["missing-tensor", "config-mismatch"])
@pytest.mark.parametrize(
    ("glob", "status"), [(UP.format(0), 1), ("*.0.*", 1), ("*.[0-4].*", 1), ("up_proj", 1), ("*.up_proj.*", 0)]
)
def test_a_glob_must_cover_all_that_a_finding_stands_for(run, model, fault, glob, status):
    role = [UP.format(layer) for layer in range(6)]
    folder = model(without=role) if fault == "missing-tensor" else model(changes=dict.fromkeys(role, lambda w: w.T))
    done = run("check", folder, "--accept", f"{fault}:{glob}", "--json")
    assert (done.status, bool(done.json["unused_acceptances"]), glob in done.err) == (status, status, status)


def test_a_finding_that_lists_its_tensors_is_covered_exactly():
    (rule,) = inspector.rules("missing-tensor")
    finding = rule.found("Two are missing.", "a.0.w", others=["a.1.w"])
    assert [Acceptance(rule.code, glob).covers(finding) for glob in ("a.0.*", "a.[01].w")] == [False, True]


def test_failing_on_warnings_includes_what_could_not_be_checked(run, model):
    strict, sound, part = ("--fail-on", "warning"), model(), model("part")
    (part / "config.json").write_text('{"hidden_size": 64}')
    for arguments in (
        ("scan", "demo-damaged", "--accept", "non-finite"),
        ("scan", "demo", "--budget", "400KB"),
        ("diff", "demo", "demo", "--budget", "600KB"),
        ("check", part),
    ):
        assert [run(*arguments).status, run(*arguments, *strict).status] == [0, 1], arguments
    for arguments in (("check", sound), ("scan", sound), ("diff", sound, sound)):
        assert run(*arguments, *strict).status == 0, arguments


def test_changed_broken_and_unpaired_tensors_can_each_be_accepted(run, model, tmp_path):
    changes = {UP.format(0): lambda w: w + w.flip(0) / 4, UP.format(1): lambda w: 2 * w, UP.format(2): lambda w: w.T}
    a, b = model(), model("b", without=[NORM], changes=changes)
    accepted = ["changed:layers.0.*", "scaled", "transposed", f"unpaired-a:{NORM}"]
    for left_out in accepted:
        assert inspector.diff(a, b, accept=set(accepted) - {left_out}).differs, left_out
    flags = [f"--accept={each}" for each in accepted]
    done = run("diff", a, b, *flags, "--fail-on=warning", "--json", "-o", tmp_path / "r.csv")
    assert (done.status, done.json["differs"], statuses(done.json)["values"]) == (0, False, "passed")
    assert {each["check"] for each in done.json["findings"] if each["accepted"]} == {
        each.partition(":")[0] for each in accepted
    }
    assert {pair["a"] for pair in done.json["pairs"] if pair["accepted"]} == set(changes)
    assert not done.json["verdict"].startswith(("Identical", "The same"))
    with (tmp_path / "r.csv").open() as file:
        assert sum("accepted" in row["findings"] for row in csv.DictReader(file)) == 4
    assert compare.tone(inspector.diff(a, b, accept=accepted)) != "good"
    assert statuses(run("diff", a, b, *flags[1:], "--json").json)["values"] == "failed"


def test_a_policy_file_is_the_flags_as_data(run, tmp_path):
    text = 'fail-on = "warning"\n[[accept]]\ncode = "non-finite"\ntensor = "*.q_proj.*"\nreason = "Planted <b>"\n'
    (policy := tmp_path / "p.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    scan = ("scan", "demo-damaged", "--policy", policy)
    done = run(*scan, "--json")
    assert done.status == 1
    assert [each["accepted_because"] for each in done.json["findings"] if each["accepted"]] == ["Planted <b>"]
    assert run(*scan, *(f"--accept={each['check']}" for each in done.json["findings"][:-1])).status == 0
    for suffix in ("md", "html"):
        done = run(*scan, "--fail-on", "error", "-o", report := tmp_path / f"r.{suffix}")
        assert done.status == 0
        assert all("accepted error" in view and "Planted" in view for view in (done.out, report.read_text()))
    with pytest.warns(UserWarning, match="gaps"):
        assert inspector.scan("demo-damaged", policy=policy, fail_on="error", accept=["gaps"]).passes


def test_the_manuals_policy_accepts_what_it_names(tmp_path):
    (text,) = blocks(ROOT / "docs/ci.md", "toml")
    (policy := tmp_path / "release.toml").write_text(text)
    result = inspector.scan("demo-damaged", policy=policy)
    assert {each.check for each in result.findings if each.accepted} == {"zero-rows", "identical-weights"}


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('fail_on = "error"', "fail-on"),
        ('fail-on = "warnings"', "mean warning"),
        ('accept = ["zero-row:*"]', "zero-rows"),
        ('accept = ["zero-rows:"]', "glob"),
        ('[[accept]]\ncode = "gaps"\ntensors = "x"', "mean tensor"),
        ('[[accept]]\ncode = "gaps"\ntensor = ["x"]', "tensor"),
        ('[[accept]]\nreason = "x"', "code"),
        ('[accept]\ncode = "gaps"', "[[accept]]"),
        ("accept = [", "TOML"),
    ],
)
def test_a_faulty_policy_is_refused_before_anything_is_read(run, hub, tmp_path, text, named):
    (policy := tmp_path / "p.toml").write_text(text)
    for verb in (["check"], ["scan"], ["diff", "owner/base"]):
        done = run(*verb, "owner/model", "--policy", policy)
        assert (done.status, named in done.err.replace(str(policy), ""), hub.requests) == (2, True, [])
    with pytest.raises(UsageError):
        inspector.check("owner/model", policy=policy)


def test_text_from_files_stays_text_in_markdown():
    hostile = [
        "![x](http://a.example/i.png) [y](z) <img src=x> www.a.example a@b.example",
        "@someone #12 GH-3 deadbeef1 :smile: $x$ &amp; *a* ~~b~~",
        "` `` a`b `c d`e | \\| \\\\|\n# heading\n| a | b |",
    ]
    (rule,), sound = inspector.rules("bad-config"), inspector.check("demo")
    findings = tuple(replace(rule.found(text), accepted=True, accepted_because=text) for text in hostile)
    statements = tuple(replace(each, reason=" ".join(hostile)) for each in sound.statements)
    result = replace(sound, source=hostile[2], findings=findings, statements=statements)
    blocks = Markdown(markdown.report("Check", result)).parsed
    pieces = [piece for block in blocks for piece in block.children or ()]
    assert {piece.type for piece in pieces} == {"text", "code_inline", "strong_open", "strong_close"}
    outside = " ".join(piece.content for piece in pieces if piece.type == "text")
    assert not [each for each in ("@", "#", "example", "GH-3", "deadbeef", ":smile", "$", "<") if each in outside]
    cells = [blocks[place + 1].content for place, block in enumerate(blocks) if block.type == "td_open"][2::3]
    assert [cell.count("heading") for cell in cells] == [1] * len(result.checked)
    assert sum(block.type == "heading_open" for block in blocks) == 2


def test_check_writes_each_report(run, model, tmp_path):
    folder = model(without=[NORM])
    for suffix in rendering.SUFFIXES:
        done = run("check", folder, "--json", "-o", report := tmp_path / f"r{suffix}")
        assert (done.status, "missing-tensor" in report.read_text()) == (1, True)
    assert json.loads((tmp_path / "r.json").read_text()) == done.json


def test_comparisons_say_what_they_leave_unchecked(run):
    released = DATA / "released/trace"
    for arguments in (("diff", "demo", "demo"), ("trace", "compare", released, LOGITS)):
        found = statuses(run(*arguments, "--json").json)
        assert (found["values"], found["loading"], found["template"]) == ("passed", "skipped", "skipped")
    for arguments in (("diff", "demo", "demo"), ("scan", "demo")):
        assert all(aspect in run(*arguments).out.splitlines()[-1] for aspect in found)
