"""NFT's faults, each beside healthy loops of the same shape. The healthy loop is also each fault with its fix."""

import json
import shutil

import pytest

import paritycheck
from paritycheck.dump.reader import open_dump
from paritycheck.dump.schema import ROSTERS
from paritycheck.errors import InputError
from tests.labs.forks import captured, dump_loop, nft
from tests.labs.shapes import NFT_FAULTS
from tests.support import cli

OLD_POLICIES = [{"old": "adapter"}, {"old": "model", "lora": False}, {"old": "swap"}]
SHAPES = [old | {"engine": engine} for old in OLD_POLICIES for engine in (False, True)]


def dump(folder, capture=None, **options):
    captured(folder, nft, capture=capture, **options)
    return folder


def judge(folder, capture=None, **options):
    return paritycheck.compare(dump(folder / "dump", capture, **options))


def told(result):
    return [result.verdict, *(f"{one.cause}: {one.kind}" if one.kind else one.cause for one in result.findings)]


def warned(result):
    return [text.partition(":")[0] for text in result.warnings]


def name(options):
    return ",".join(f"{key}={value}" for key, value in options.items()) if isinstance(options, dict) else str(options)


def without_engine(folder):
    return without(folder, grad=False)


def without(folder, *, grad):
    """As if those processes had never been captured."""
    for process in open_dump(folder).folders:
        if any(event.record.grad for event in process.events) == grad:
            shutil.rmtree(process.path)
            for roster in folder.glob(ROSTERS):
                if process.path.name in roster.read_text():
                    roster.unlink()
    return folder


@pytest.mark.parametrize("shape", SHAPES, ids=name)
def test_each_pass_gets_its_role(tmp_path, shape):
    result = judge(tmp_path, reference=True, updates=2, **shape)
    assert (told(result), result.warnings) == (["parity"], ())
    figures = result.nft
    assert figures.policy_rows == figures.old_rows == figures.reference_rows == result.rows.paired / 2 == 144
    assert figures.old_versions == figures.matching_versions == 3
    assert figures.traced_rows >= 72


@pytest.mark.parametrize(
    "options",
    [
        {"old": None, "updates": 2, "reference": True},
        {"decay": 0.0, "updates": 2, "ahead": True, "same_prompts": True},
        {"solver": "sde", "guidance": 3.0, "drawn_levels": True},
        {"solver": "multistep", "guidance": 3.0, "half": True, "engine": True},
        {"solver": "ddim"},
        {"source": True, "shared_noise": True, "evaluate": True},
        {"every": 2, "levels": (2,), "old": "swap", "lora": False},
        {"tokens": 8},
    ],
    ids=name,
)
def test_healthy_habits_pass(tmp_path, options):
    result = judge(tmp_path, **options)
    assert (told(result), result.warnings, result.nft.matching_versions > 1) == (["parity"], (), True)


@pytest.mark.parametrize("shape", SHAPES, ids=name)
@pytest.mark.parametrize(
    ("fault", "finding"), [("sends trained", "old-policy: trained"), ("frozen", "frozen-old-policy")]
)
def test_the_old_policy_samples_and_moves(tmp_path, shape, fault, finding):
    assert told(judge(tmp_path, fault=fault, **shape)) == ["mismatch", finding]


@pytest.mark.parametrize(("fault", "options", "finding"), NFT_FAULTS, ids=name)
def test_a_fault_is_named(tmp_path, fault, options, finding):
    assert told(judge(tmp_path, fault=fault, **options)) == ["mismatch", finding]


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"overlap": True, "engine": True}, "old-policy"),
        ({"every": 4, "rounds": 2}, "frozen-old-policy"),
        ({"every": 9, "paired": True}, "frozen-old-policy"),
        ({"every": 9, "old_pass": False}, "old-policy"),
        ({"fault": "sends trained", "old": "model", "lora": False, "every": 9}, "old-policy"),
    ],
    ids=name,
)
def test_what_healthy_practice_also_does_is_a_warning(tmp_path, options, rule):
    result = judge(tmp_path, **options)
    assert (told(result), warned(result)) == (["parity"], [rule])


def test_a_merged_engine_passes_only_once_its_values_are_compared(tmp_path):
    unseen = judge(tmp_path / "digests", engine="merged")
    assert told(unseen) == ["inconclusive"] and "--values all" in unseen.doubts[0]
    healthy = judge(tmp_path / "healthy", {"values": "all"}, engine="merged")
    assert (told(healthy), warned(healthy)) == (["parity"], ["old-policy"])
    faulty = judge(tmp_path / "fault", {"values": "all"}, engine="merged", fault="sends trained")
    assert told(faulty) == ["mismatch", "old-policy: trained"]


def test_a_trainer_alone_is_judged_and_recorded(tmp_path):
    first, again, summed, frozen = (
        without_engine(dump(tmp_path / str(number), engine=True, **options))
        for number, options in enumerate([{}, {}, {"scale": 3.0}, {"fault": "frozen", "reference": True}])
    )
    result = paritycheck.compare(first)
    assert (told(result), result.warnings, result.nft.has_rollout) == (["parity"], (), False)
    assert "No rollout was captured" in cli("compare", first).text
    assert warned(paritycheck.compare(frozen)) == ["frozen-old-policy"]
    paritycheck.record(first, standard=(standard := tmp_path / "standard.json"))
    assert paritycheck.compare(again, standard=standard).verdict == "parity"
    assert paritycheck.compare(summed, standard=standard).verdict == "mismatch"
    assert told(paritycheck.compare(first, summed)) == ["mismatch", "gradient"]


def test_a_whole_run_is_recorded_unless_it_has_a_fault(tmp_path):
    healthy, faulty = dump(tmp_path / "healthy"), dump(tmp_path / "faulty", fault="sends trained")
    paritycheck.record(healthy, standard=(standard := tmp_path / "standard.json"))
    assert json.loads(standard.read_text())["portable"]["rows"] == 144
    assert paritycheck.compare(healthy, standard=standard).verdict == "parity"
    with pytest.raises(InputError, match="fails parity"):
        paritycheck.record(faulty, standard=standard)
    assert "--tap" not in cli("compare", faulty).text + cli("compare", healthy).text


def test_another_runs_rollout_does_not_pass(tmp_path):
    trainer, other = (
        without_engine(dump(tmp_path / "trainer", engine=True)),
        dump(tmp_path / "other", engine=True, seed=1),
    )
    result = paritycheck.compare(trainer, without(other, grad=True))
    assert result.verdict != "parity" and "hold none of the rollout's samples" in (*result.failures, *result.doubts)[0]


def reinforcing(beside):
    """A loss with no ratio on the rollout's own latents. `beside` is the pass without grad that goes with each."""
    import copy

    import torch

    from tests.labs import nft

    o = nft.SimpleNamespace(**nft.DEFAULTS | {"solver": "sde"})
    model = nft.build(o)
    average = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(nft.weights_of(model, o), lr=0.02)
    for number in range(3):
        with paritycheck.label("ignore"):
            data = nft.sample(model, o, number)
        for sigma, x, following in zip(nft.SIGMAS, data["xs"], data["xs"][1:], strict=False):
            given = x, (1000 * sigma).repeat(len(x)), data["text"]
            with torch.no_grad():
                other = {"average": average, "itself": model}[beside](*given)
            out = model(*given)
            ((following - x + 0.2 * out).square().mean() + (out - other).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        nft.load(nft.weights_of(average, o), nft.weights_of(model, o))


@pytest.mark.parametrize("beside", ["average", "itself"])
def test_reinforce_is_not_taken_for_an_nft_trainer_alone(tmp_path, beside):
    captured(tmp_path, reinforcing, beside)
    with pytest.raises(InputError, match="train side alone"):
        paritycheck.compare(tmp_path)


@pytest.mark.parametrize("options", [{"old": None}, {"old": "model", "fault": "frozen"}], ids=["SFT", "DPO"])
def test_noised_latents_alone_do_not_make_a_trainer_nft(tmp_path, options):
    with pytest.raises(InputError, match="train side alone"):
        paritycheck.compare(without_engine(dump(tmp_path, engine=True, **options)))


def corrupting(mode, *, how, **options):
    """A GRPO trainer whose latents are all changed on their way."""
    import torch

    from tests.labs import loop

    sample = loop.sample

    def corrupted(model, o, *args):
        data = sample(model, o, *args)
        x, sigma = data["x"], loop.sigmas(o).view(1, -1, 1, 1, 1)
        noise = torch.randn_like(x)
        return data | {"x": {"noised": x + 0.5 * noise, "as NFT": (1 - sigma) * x[:, -1:] + sigma * noise}[how]}

    loop.sample = corrupted
    return loop.run(mode, **options)


@pytest.mark.parametrize(("how", "capture"), [("noised", {}), ("as NFT", {}), ("noised", {"loss": False})])
def test_grpo_with_corrupted_latents_is_not_taken_for_nft(tmp_path, how, capture):
    dumps, _ = dump_loop(
        tmp_path, split=True, tapped=False, capture=capture, program=corrupting, how=how, recompute=True
    )
    result = paritycheck.compare(*dumps)
    assert result.verdict != "parity" and (result.nft is None or capture)
    assert capture or "begin with the same weights" in result.doubts[0]


@pytest.mark.parametrize("capture", [{"rows": 0.5}, {"loss": False}, {"every": 2}], ids=name)
def test_a_thinner_capture_keeps_the_check_of_the_weights(tmp_path, capture):
    assert told(judge(tmp_path / "healthy", capture, engine=True, rounds=5)) == ["parity"]
    faulty = judge(tmp_path / "fault", capture, engine=True, rounds=5, fault="sends trained")
    assert told(faulty)[:2] == ["mismatch", "old-policy: trained"]


def test_a_step_that_ends_every_forward_does_not_make_the_old_pass_a_sampler(tmp_path):
    options = {"capture": {"taps": ("tests.labs.nft:euler_step",)}, "through_step": True, "ahead": True, "old": "swap"}
    healthy = judge(tmp_path / "healthy", **options)
    assert (told(healthy), healthy.warnings, healthy.nft.old_rows) == (["parity"], (), 72)
    assert told(judge(tmp_path / "fault", fault="sends trained", **options)) == ["mismatch", "old-policy: trained"]


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("options", [{"engine": True}, {"updates": 2}, {"ahead": True}], ids=name)
def test_the_windows_of_a_long_run_are_judged(tmp_path, options, every):
    result = judge(tmp_path, {"every": every}, rounds=5, **options)
    assert (told(result), result.warnings) == (["parity"], ())
    assert cli("watch", "--once", tmp_path / "dump").code == 0
