"""Every way of asking gives the same answer, under the same options."""

import json

import pytest

import paritycheck
from paritycheck.commands.align import _compare as as_align_compares
from paritycheck.paired.recipe.load import load_recipe
from tests.comparator.test_frozen import FROZEN
from tests.loss import lab as loss_lab
from tests.support import cli, write
from tests.windows.long_run import Loop

CODES = {"parity": 0, "equivalent": 0, "mismatch": 1, "inconclusive": 2}


def flags(options):
    return [
        word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value) if word is not True
    ]


def agreed(dump, assert_parity, tmp_path, **options):
    """The verdict, once the command, `record`, `align` and the fixture have all given it."""
    result = paritycheck.compare(dump, **options)
    verdict, passes = result.verdict, CODES[result.verdict] == 0
    printed = cli("compare", dump, "--json", "-", *flags(options))
    report = json.loads(printed.out)
    assert (printed.code, report["verdict"]) == (CODES[verdict], verdict)
    assert [one["cause"] for one in report["findings"]] == [one.cause for one in result.findings]
    assert (verdict == "mismatch") <= bool(result.standing) and (verdict == "inconclusive") <= bool(result.doubts)
    assert as_align_compares(options, load_recipe(), [dump]).verdict == verdict
    assert cli("record", dump, "--standard", tmp_path / "standard.json", *flags(options)).code == (0 if passes else 2)
    if passes:
        assert assert_parity(dump, **options).verdict == verdict
        (tmp_path / "standard.json").unlink()
    else:
        with pytest.raises(AssertionError, match=verdict.upper()):
            assert_parity(dump, **options)
    return verdict


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.extended] * (at % 8 > 0)) for at, name in enumerate(FROZEN["scenarios"])],
)
def test_on_every_scenario(lab, name, assert_parity, tmp_path):
    assert agreed(lab / name, assert_parity, tmp_path) == FROZEN["scenarios"][name][0]


@pytest.mark.parametrize(
    ("loop", "options", "expected"),
    [
        (Loop(4), {}, "parity"),
        (Loop(4, fault="timestep", since=2), {}, "mismatch"),
        (Loop(4, fault="timestep", since=2), {"config": "input.timestep"}, "mismatch"),
        (Loop(6, apart=True, uncaptured=range(2, 3), engine_restarts=(3,)), {"strict": True}, "parity"),
        (Loop(4, apart=True, fault="sync", since=2), {"clip_range": 0.2}, "mismatch"),
    ],
)
def test_on_a_run_in_windows(loop, options, expected, assert_parity, tmp_path):
    loop.run(dump := tmp_path / "dump", every=2)
    if "config" in options:
        waiver = f'[[waivers]]\nsite = "{options["config"]}"\nreason = "known"\nmax_rel = 0.1\n'
        options = {"config": write(tmp_path / "config.toml", waiver)}
    assert agreed(dump, assert_parity, tmp_path, **options) == expected
    assert cli("watch", dump, "--once", *flags(options)).code == CODES[expected]
    watched = [result.windows[0].outcome for result in paritycheck.watch(dump, follow=False, **options)]
    assert watched == [window.outcome for window in paritycheck.compare(dump, **options).windows]


@pytest.mark.parametrize(("options", "expected"), [({}, "mismatch"), ({"accept": "untrained-weights"}, "equivalent")])
def test_on_a_fault_of_the_training(options, expected, assert_parity, tmp_path):
    loss_lab.capture(dump := tmp_path / "dump", fault="detached")
    assert agreed(dump, assert_parity, tmp_path, **options) == expected
