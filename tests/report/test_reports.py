import json
import sys
from dataclasses import replace
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest
from markdown_it import MarkdownIt

import paritycheck
from paritycheck.report import markdown, terminal
from paritycheck.report.json import schema
from paritycheck.result import Finding, Result, Site, Tensors
from tests.standards.runs import write_run
from tests.support import ROOT, cli, nudged, pair, write

X = np.arange(1, 7, dtype=np.float32)
SCHEMA = ROOT / "docs" / "report.schema.json"
MARKUP = [
    "<script>alert(1)</script><img src=x onerror=alert(1)>",
    "[bold red]a[/] **b** _c_ `d` ~~e~~ $f$ &amp; | g",
    "![i](https://example.com/i.png) @someone #12 a|b@`c`",
    "]]> \x1b[2J\x00\n# PARITY \u202e",
]


def shown(name):
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in name)


def report(tmp_path, kind, *arguments):
    outcome = cli("compare", *arguments, f"--{kind}", tmp_path / "out" / kind)
    return outcome, (tmp_path / "out" / kind).read_text()


def strict_json(text):
    parsed = json.loads(text, parse_constant=pytest.fail)
    jsonschema.validate(parsed, json.loads(SCHEMA.read_text()))
    return parsed


def test_the_committed_schema_is_current():
    assert json.loads(SCHEMA.read_text()) == schema(), "`make docs` writes it"


def test_json_of_a_dump_against_its_standard(tmp_path):
    cli("record", write_run(tmp_path / "first"), "--standard", tmp_path / "s.json")
    dump = write_run(tmp_path / "run", fault=("blocks.1", 0), loss=float("nan"))
    found = strict_json(report(tmp_path, "json", dump, "--standard", tmp_path / "s.json")[1])
    assert (found["verdict"], found["rows"]["paired"], found["log_prob"]) == ("mismatch", 6, None)
    assert found["tensors"] == {"compared": 36, "bit_exact": 30, "dtype_mismatches": 0, "shape_mismatches": 0}
    assert (found["findings"][0]["site"], found["metrics"][0]["observed"]) == ("blocks.1", [[1.0, None]])


def test_json_on_stdout_is_alone_there(tmp_path):
    outcome = cli("compare", *pair(tmp_path, {"x": X * np.inf}, {"x": X}), "--json", "-")
    assert strict_json(outcome.out)["sites"][0]["difference"]["max_abs"] is None
    assert outcome.err.startswith("MISMATCH")


def test_unusable_input_replaces_an_earlier_pass(tmp_path):
    paths = pair(tmp_path, {"x": X}, {"x": X})
    assert strict_json(report(tmp_path, "json", *paths)[1])["verdict"] == "parity"
    outcome, text = report(tmp_path, "json", paths[0], tmp_path / "missing")
    assert (outcome.code, strict_json(text)["verdict"]) == (2, "inconclusive")


def test_a_report_is_never_written_over_an_input(tmp_path):
    standard = write(tmp_path / "s.json", "mine")
    assert cli("compare", write_run(tmp_path / "run"), "--standard", standard, "--json", standard).code == 2
    assert standard.read_text() == "mine"


def test_a_report_that_cannot_be_written_is_exit_2_and_the_verdict_is_still_shown(tmp_path):
    outcome = cli("compare", *pair(tmp_path, {"x": X}, {"x": -X}), "--html", tmp_path)
    assert (outcome.code, "MISMATCH" in outcome.out, "cannot be written" in outcome.err) == (2, True, True)


def test_a_result_that_judged_nothing_is_not_parity():
    assert Result().verdict == "inconclusive"


def test_the_verdict_cause_and_fix_fit_one_screen(tmp_path):
    result = paritycheck.compare(write_run(tmp_path / "run", fault=("blocks.1", 0)))
    long = "transformer_blocks.10.attn.processor.to_added_qkv.base_layer" * 2
    finding = replace(result.findings[0], evidence=("word " * 40,) * 30)
    sites = (*result.sites, replace(result.sites[-1], site=long))
    crowded = replace(result, sites=sites, failures=("why " * 30,) * 9, warnings=("mind " * 90,) * 9)
    lines = terminal.render(replace(crowded, findings=(replace(finding, summary="what " * 200),))).splitlines()
    for text in ("MISMATCH 6 of 36 tensors differ", "The step was not observed", "at blocks.1", finding.fix):
        assert text in " ".join(" ".join(lines).split())
    assert len(lines) <= 24
    passing = terminal.render(replace(crowded, verdict="parity", findings=(), failures=())).splitlines()
    assert len(passing) <= 10 and "more remarks; --verbose has all." in passing[-2]
    full = terminal.render(replace(crowded, findings=(finding,) * 20), verbose=True).splitlines()
    assert sum("word word" in line for line in full) > 30 * 20
    # The command stays whole, so that it can be copied.
    assert lines[-1] == full[-1] and lines[-1].endswith("--accept rounding")
    assert max(map(len, [*lines[:-1], *full[:-1]])) <= 80


@pytest.mark.parametrize(("tty", "no_color", "coloured"), [(True, "", True), (True, "1", False), (False, "", False)])
def test_colour_is_for_terminals_that_want_it(tmp_path, monkeypatch, capsys, tty, no_color, coloured):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: tty)
    monkeypatch.setattr("sys.argv", ["paritycheck", "compare", *map(str, pair(tmp_path, {"x": X}, {"x": X}))])
    with pytest.raises(SystemExit):
        paritycheck.commands.main()
    assert ("\x1b[" in capsys.readouterr().out) == coloured


@pytest.mark.parametrize("name", MARKUP, ids=range(len(MARKUP)))
def test_markup_in_a_name_stays_text(tmp_path, name):
    paths = pair(tmp_path, {name: nudged(X)}, {name: X})
    outcome, text = report(tmp_path, "markdown", *paths)
    assert shown(name) in outcome.text
    assert outcome.out.replace("\n", "").isprintable()

    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    inline = [token.children for token in blocks if token.type == "inline"]
    assert {child.type for children in inline for child in children} <= {"text", "code_inline"}
    assert "html_block" not in {token.type for token in blocks}
    assert shown(name) in ["".join(child.content for child in children) for children in inline]
    assert not any("@" in child.content for children in inline for child in children if child.type == "text")

    cases = ElementTree.fromstring(report(tmp_path, "junit", *paths)[1]).iter("testcase")
    assert f"other values at {shown(name)}" in [case.get("name") for case in cases]
    assert strict_json(report(tmp_path, "json", *paths)[1])["first_divergence"] == name
    html = report(tmp_path, "html", *paths)[1]
    assert not any(raw in html for raw in ("<img", "<script>alert", "\x1b", "\x00"))


@pytest.mark.parametrize(("right", "failures", "errors"), [({"x": X}, 0, 0), ({"x": -X}, 2, 0), ({"y": X}, 0, 1)])
def test_junit_follows_the_verdict(tmp_path, right, failures, errors):
    suite = ElementTree.fromstring(report(tmp_path, "junit", *pair(tmp_path, {"x": X}, right))[1]).find("testsuite")
    assert (int(suite.get("failures")), int(suite.get("errors"))) == (failures, errors)
    assert (len(suite.findall("*/failure")), len(suite.findall("*/error"))) == (failures, errors)


def test_an_endless_name_does_not_stall_a_report():
    result = Result(failures=("x" * 5_000_000,))
    assert all(len(report.render(result)) < 10_000 for report in (terminal, markdown))


def test_markdown_fits_a_comment():
    finding = Finding(cause="unknown", site="x", confidence="likely", summary="word " * 200, fix="none")
    sites = (Site(site="x", compared=1, bit_exact=0),)
    text = markdown.render(
        Result(verdict="mismatch", tensors=Tensors(compared=1), sites=sites, findings=(finding,) * 500)
    )
    assert text.startswith("## MISMATCH")
    assert len(text) < 65_536
