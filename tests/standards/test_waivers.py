import json
import textwrap
from dataclasses import replace

import numpy as np
import pytest

import paritycheck
from paritycheck.numerics.distances import measure
from paritycheck.result import Site
from paritycheck.rules.forward.unequal import unequal_sites
from paritycheck.standards.format import Waiver
from paritycheck.standards.waivers import waive
from paritycheck.verdict import verdict
from tests.support import cli, nudged, pair, write

X = np.array([1.1, 2.2, 4.0], np.float32)
HALF = X.astype(np.float16)


def config(tmp_path, terms, site="blocks.*"):
    return write(tmp_path / "config.toml", f'[[waivers]]\nsite = "{site}"\nreason = "fused kernel"\n{terms}\n')


@pytest.mark.parametrize(
    ("left", "terms", "objection"),
    [
        (nudged(X, 2), "max_ulps = 2", None),
        (nudged(X, 3), "max_ulps = 2", "it needs max_ulps = 3"),
        (X * np.float32([1, 1, 1.25]), "max_rel = 0.25", None),
        (X * np.float32([1, 1, 1.5]), "max_rel = 0.25", "it needs max_rel = 0.5"),
        (HALF, 'dtypes = ["fp16", "float32"]', None),
        (nudged(HALF), 'dtypes = ["fp16", "fp32"]', "1 ULPs from an exact cast"),
        (nudged(HALF), 'dtypes = ["fp16", "fp32"]\nmax_ulps = 1', None),
        (HALF, 'dtypes = ["bf16", "fp32"]', "its dtypes are fp16 and fp32"),
        (nudged(X), 'dtypes = ["fp16", "fp32"]', "its dtypes are fp32 and fp32"),
        (HALF, "max_ulps = 100", "the waiver names none"),
        (X[:2], "max_rel = 1e9", "its shapes differ"),
        (X * np.float32([np.nan, 1, 1]), "max_rel = 1e9", "a NaN or an infinity"),
    ],
)
def test_a_waiver_holds_only_for_what_it_names(tmp_path, left, terms, objection):
    result = paritycheck.compare(*pair(tmp_path, {"blocks.0": left}, {"blocks.0": X}), config=config(tmp_path, terms))
    (use,) = result.waivers
    if objection is None:
        assert (result.verdict, use.covered, result.findings[0].waived) == ("parity", ("blocks.0",), True)
    else:
        assert (result.verdict, use.covered, result.findings[0].waived) == ("mismatch", (), False)
        assert objection in use.exceeded[0]


def test_a_waiver_lifts_neither_another_site_nor_a_missing_tensor(tmp_path):
    waivers = config(tmp_path, "max_ulps = 1")
    for left in ({"blocks.0": nudged(X), "out": nudged(X)}, {"blocks.0": nudged(X)}):
        assert (
            paritycheck.compare(*pair(tmp_path, left, {"blocks.0": X, "out": X}), config=waivers).verdict == "mismatch"
        )


def test_a_bound_needs_the_values_of_every_unequal_tensor():
    site = Site(site="a", compared=2, bit_exact=0, difference=measure(nudged(X), X))
    waivers = [Waiver(site="*", reason="known", max_ulps=5)]
    waived = waive(unequal_sites([site]), [site], waivers)
    assert (verdict(waived.entries), waived.tightest) == ("mismatch", ())
    assert "--values all" in waived.uses[0].exceeded[0]
    site = replace(site, bit_exact=1)
    assert verdict(waive(unequal_sites([site]), [site], waivers).entries) == "parity"


@pytest.mark.parametrize("sites", [1, 2])
def test_the_printed_waivers_pass_and_anything_worse_fails(tmp_path, sites):
    right = {f"x[{index}]": X for index in range(sites)} | {"time": X}
    left = {f"x[{index}]": nudged(X, index + 2) for index in range(sites)} | {"time": HALF}
    out = cli("compare", *pair(tmp_path, left, right), "--verbose").out
    printed = textwrap.dedent(out[out.index("    [[waivers]]") : out.index("\nCoverage")])
    waivers = write(tmp_path / "config.toml", printed)
    assert cli("compare", *pair(tmp_path, left, right), "--config", waivers).code == 0
    left["x[0]"] = nudged(X, sites + 2)
    assert cli("compare", *pair(tmp_path, left, right), "--config", waivers).code == 1


@pytest.mark.parametrize("left", [X, nudged(X)], ids=["unused", "used"])
def test_waivers_appear_in_every_report(tmp_path, left):
    kinds = ("json", "markdown", "junit", "html")
    options = [word for kind in kinds for word in (f"--{kind}", tmp_path / kind)]
    paths = pair(tmp_path, {"blocks.0": left}, {"blocks.0": X})
    outcome = cli("compare", *paths, "--config", config(tmp_path, "max_ulps = 1"), *options)
    assert outcome.code == 0
    for text in (outcome.text, *((tmp_path / kind).read_text() for kind in kinds[1:])):
        assert "fused kernel" in text
        assert ("unused" in text.lower()) == (left is X)
    assert json.loads((tmp_path / "json").read_text())["waivers"][0]["covered"] == ([] if left is X else ["blocks.0"])


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("", "needs dtypes, max_ulps or max_rel"),
        ("max_ulp = 1", "unknown field `max_ulp`"),
        ("max_ulps = -1", "max_ulps"),
        ("max_rel = nan", "max_rel"),
        ("max_rel = inf", "max_rel"),
        ('dtypes = ["fp32", "half"]', "dtypes are two of"),
        ("max_ulps =", "not valid TOML"),
    ],
)
def test_a_bad_waiver_is_refused(tmp_path, terms, message):
    outcome = cli("compare", *pair(tmp_path, {"x": X}, {"x": X}), "--config", config(tmp_path, terms))
    assert (outcome.code, "config.toml" in outcome.err, message in outcome.err) == (2, True, True)


def test_no_waiver_is_advised_for_many_sites(tmp_path):
    outcome = cli("compare", *pair(tmp_path, *({f"x{i}": one for i in range(9)} for one in (nudged(X), X))))
    assert (outcome.code, "[[waivers]]" in outcome.out) == (1, False)
