"""The list of rules, and what is made from it."""

import re
import subprocess
import sys

import pytest

from paritycheck.result.entry import Entry
from paritycheck.rules.pages import markdown
from paritycheck.rules.registry import GROUPS, rules, rules_of
from paritycheck.verdict import verdict
from tests.support import ROOT, cli

SOURCES = {path: path.read_text() for path in (ROOT / "paritycheck").rglob("*.py")}


def test_the_manual_has_the_rules_as_they_are():
    assert (ROOT / "docs" / "rules.md").read_text() == markdown(), "python -m paritycheck.rules.pages > docs/rules.md"


def test_every_rule_is_found_once_and_has_a_turn_of_its_own():
    written = sum(text.count("\nRULE = Rule(") for text in SOURCES.values())
    assert len(rules()) == sum(len(rules_of(group)) for group in GROUPS) == written
    turns = [turn for rule in rules().values() for turn in rule.explains]
    assert len(turns) == len(set(turns))


def test_every_cause_in_the_source_is_a_rule():
    named = {name for text in SOURCES.values() for name in re.findall(r'\b(?:cause|rule)="([\w-]+)"', text)}
    assert "input-cast" in named and named <= rules().keys()


def test_explain_lists_every_rule_and_prints_its_page():
    listing = cli("explain")
    for rule in rules().values():
        assert f"\n  {rule.id} " in listing.out
    page = cli("explain", "clipped")
    assert page.code == 0 and "More than 10% of the samples is a mismatch" in page.text and "Fix:" in page.text
    outcome = cli("explain", "cliped")
    assert outcome.code == 2 and "The nearest is 'clipped'" in outcome.text


def test_explain_needs_no_torch():
    code = "import sys, paritycheck.rules.pages as pages; pages.markdown(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("effects", "expected"),
    [
        (["note", "warning", "waived", "excused"], "parity"),
        (["warning", "accepted"], "equivalent"),
        (["accepted", "doubt"], "inconclusive"),
        (["doubt", "fault", "accepted"], "mismatch"),
    ],
)
def test_the_worst_effect_decides(effects, expected):
    assert verdict(Entry(rule="unequal", effect=effect) for effect in effects) == expected
