"""A comparison's verdict and views, given what its parts have found."""

from dataclasses import replace

import pytest

from inspector.core.findings import Finding
from inspector.operations.check.result import absent, skipped
from inspector.operations.diff.result import ConfigChange, Diff, Pair
from inspector.render import compare, reports

SAME = Diff("a", "b", (Pair("w", "w", "identical", rel_error=0.0, coverage=1.0),), (), (), (), 0.0, 1.0, (), (), 0)


def finding(severity, aspect):
    return Finding("some-rule", severity, None, "It differs.", aspect=aspect)


@pytest.mark.parametrize(
    ("changes", "named", "tone", "passes"),
    [
        ({"findings": (finding("error", "settings"),)}, "settings", "error", False),
        ({"findings": (finding("warning", "tokenizer"),)}, "tokenizer", "warning", True),
        ({"statements": (skipped("template", "it does not render"),)}, "template", "note", True),
    ],
)
def test_equal_tensors_are_no_all_clear(changes, named, tone, passes):
    result = replace(SAME, **changes)
    assert not result.verdict.startswith("Identical") and "identical" in result.verdict and named in result.verdict
    assert (compare.tone(result), result.passes) == (tone, passes)


def test_notes_and_what_does_not_apply_leave_it_green():
    result = replace(SAME, findings=(finding("note", "settings"),), statements=(absent("template", "it has none"),))
    assert result.verdict.startswith("Identical") and compare.tone(result) == "good"


@pytest.mark.parametrize("suffix", [".txt", ".json", ".md", ".html"])
def test_every_view_shows_the_template_partner_region_and_settings_as_text(suffix):
    pair = Pair("w", "w", "broken", "swapped", rel_error=1.0, coverage=1.0, partner="the_partner", region="3:17, :")
    template = "--- A\n+++ B\n@@ -1 +1 @@\n-old_line\n+```<script>new_line\x1b[2J"
    result = replace(SAME, pairs=(pair,), template_diff=template, config=(ConfigChange("rope_theta", 1, 2),))
    shown = "\n".join(compare.lines(result)) if suffix == ".txt" else reports.of_diff(result).content(suffix).decode()
    assert all(each in shown for each in ("the_partner", "3:17", "old_line", "new_line", "rope_theta"))
    assert suffix == ".txt" or "\x1b" not in shown  # The console spells out every line itself.
    assert suffix != ".html" or "<script>new_line" not in shown
    assert suffix != ".md" or "\n````diff\n" in shown
