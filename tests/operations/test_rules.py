import ast
import json
import re
from functools import cache

import inspector
from inspector.operations import rules
from tests.helpers import ROOT


@cache
def calls_and_imports(path):
    kinds = (ast.Call, ast.Import, ast.ImportFrom)
    return [node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, kinds)]


def calls_of(name):
    for path in (ROOT / "inspector").rglob("*.py"):
        for node in calls_and_imports(path):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == name:
                yield path.name, node


def test_every_rule_is_registered_once_and_every_finding_comes_from_one():
    defined = [call.args[0] for _, call in calls_of("Rule")]
    assert len(defined) == len(inspector.rules())
    assert {code.value for code in defined if isinstance(code, ast.Constant)} <= {r.code for r in inspector.rules()}
    assert len({rule.code for rule in inspector.rules()}) == len(inspector.rules())
    assert [file for file, _ in calls_of("Finding")] == ["findings.py"]


def imported_by(path):
    for node in calls_and_imports(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_every_rule_lives_in_a_module_that_another_imports():
    """The registry finds rules by itself, so it would list one that can never be raised."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "inspector").rglob("*.py")
    }
    imported = {other for name, path in paths.items() for other in imported_by(path) if other != name}
    homes = {name for name, path in paths.items() if re.search(rb"\bRule\(", path.read_bytes())}
    assert homes
    assert homes - imported == set()


def test_the_manual_is_made_from_the_registry():
    assert (ROOT / "docs/rules.md").read_text(encoding="utf-8") == rules.manual_page(), "run `make rules`"


def test_the_verb_lists_explains_and_suggests(run, tmp_path):
    listed = run("rules", "--json", "-o", tmp_path / "rules.json").json
    assert listed == json.loads((tmp_path / "rules.json").read_text())
    severities = {rule["code"]: rule["severity"] for rule in listed["rules"] if rule["summary"]}
    for finding in run("scan", "demo-damaged", "--json").json["findings"]:
        assert severities[finding["check"]] == finding["severity"]
    (rule,) = inspector.rules("zero-rows")
    assert all(part in run("rules", "zero-rows").out for part in (rule.summary, rule.reason, rule.remedy))
    mistyped = run("rules", "zero-row")
    assert (mistyped.status, "zero-rows" in mistyped.err) == (2, True)
