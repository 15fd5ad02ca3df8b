"""The trainer's real ratio and its step's direction: with both steps tapped, the rollout's alone, or none."""

import random

import pytest
import torch

from paritycheck.report import terminal
from tests.loss import lab

TAPS = ["both", "rollout", "none"]
# GRPO's ratio, however it is arranged.
ARRANGEMENTS = [
    {},
    *({"cfg": cfg} for cfg in (None, "apart", "detached", "rescaled", "no_grad")),
    *({"loss": loss} for loss in ("kl-of-means", "kl-of-log-probs", "forward-kl", "no-advantage", "scaled", "summed")),
    *({"square": square} for square in ("product", "mse", "scaled", "masked")),
    *({"joined": joined} for joined in ("stack", "cat")),
    *({"checkpoint": kind} for kind in ("model", "reentrant")),
    {"sde": "cps"},
    {"shared_noise": True},
    {"dtype": "bfloat16"},
    {"dtype": "float16", "loss": "scaled"},
]


def name(options):
    return ",".join(f"{key}={value}" for key, value in options.items()) if isinstance(options, dict) else None


def causes(result):
    return [finding.cause for finding in result.findings]


def said(result):
    return " ".join(terminal.render(result, verbose=True).split())


def crossed(cases, choices):
    """Each case with one of the choices in turn. The other combinations are for the extended tests."""
    return [
        pytest.param(case, choice, marks=[pytest.mark.extended] * ((row - column) % len(choices) != 0))
        for row, case in enumerate(cases)
        for column, choice in enumerate(choices)
    ]


@pytest.mark.parametrize(("options", "taps"), crossed(ARRANGEMENTS, TAPS), ids=name)
def test_a_healthy_loss_passes_and_shuffled_old_log_probs_do_not(judge, options, taps):
    healthy = judge(taps=taps, **options)
    assert healthy.verdict == "parity", said(healthy)
    assert healthy.loss.ratio.judged == healthy.loss.ratio.samples == 16
    assert (healthy.loss.direction is not None) == (taps == "rollout")
    if options == {"loss": "summed"} and taps != "both":
        return
    faulty = judge(taps=taps, fault="shuffled", **options)
    assert (faulty.verdict, causes(faulty)) == ("mismatch", ["old-log-prob"]), said(faulty)


@pytest.mark.parametrize("taps", TAPS)
def test_the_report_has_the_ratio_that_the_loss_used_and_names_the_permutation(judge, taps):
    result = judge(taps=taps, fault="shuffled")
    (finding,) = result.findings
    assert "other samples" in finding.summary and "samples [0, 1, 2, 3] have those of [3, 0, 1, 2]" in said(result)
    assert finding.confidence == ("confirmed" if taps == "both" else "likely")
    assert result.loss.ratio.clip == (1 - 1e-4, 1 + 2e-4) and result.loss.ratio.clipfrac == 1
    assert "with 100% clipped" in said(result)


@pytest.mark.parametrize(
    ("fault", "taps", "words"),
    [
        *(("step-offset", taps, "those of 1 step later") for taps in TAPS[:2]),
        *(("constant", taps, "each is 0.25 too low") for taps in TAPS),
        *(("old-in-bf16", taps, "cast to bf16") for taps in TAPS[:2]),
        ("stale", "both", "does not subtract the log-probs that the rollout computed"),
        *((fault, "none", "Either the old log-probs") for fault in ("stale", "step-offset", "old-in-bf16")),
    ],
)
def test_other_wrong_old_log_probs(judge, fault, taps, words):
    result = judge(taps=taps, fault=fault)
    assert (result.verdict, causes(result)) == ("mismatch", ["old-log-prob"]) and words in said(result), said(result)


STEP_FAULTS = {"noise-level": "schedule", "step-type": "schedule", "guidance": "cfg", "next-latent": "input-value"}


LOSSES = [
    {},
    {"recompute": True},
    {"loss": "kl-of-means"},
    {"loss": "guard"},
    {"cfg": "detached"},
    {"dtype": "bfloat16"},
]


@pytest.mark.parametrize(("options", "fault"), crossed(LOSSES, STEP_FAULTS), ids=name)
def test_a_wrong_step_with_no_tap_on_the_trainer(judge, fault, options):
    result = judge(taps="rollout", fault=fault, **options)
    assert (result.verdict, causes(result)) == ("mismatch", [STEP_FAULTS[fault]]), said(result)


def test_the_guidance_scale_is_read_from_the_loss(judge):
    assert judge(taps="rollout").loss.direction.guidance_scale == pytest.approx(4.5, abs=1e-3)
    assert "guidance scale is 3, and the rollout's 4.5" in said(judge(taps="rollout", fault="guidance"))


@pytest.mark.parametrize("fault", STEP_FAULTS)
def test_a_wrong_step_with_no_tap_at_all(judge, fault):
    result = judge(fault=fault)
    assert (result.verdict, causes(result)) == ("mismatch", ["cfg" if fault == "guidance" else "schedule"]), said(
        result
    )


def test_a_tapped_step_that_is_wrong_is_not_blamed_on_the_old_log_probs(judge):
    result = judge(taps="both", fault="noise-level")
    assert result.verdict == "mismatch" and "old-log-prob" not in causes(result)


@pytest.mark.parametrize(
    "taps", [pytest.param(taps, marks=[pytest.mark.extended] * (taps != "rollout")) for taps in TAPS]
)
@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"loss": loss}, "it has no exp(new - old)") for loss in ("reinforce", "regression", "quotient")),
        ({"loss": "guard"}, "the loss scales or shifts the difference"),
        ({"loss": "padded"}, "they may be padding"),
        *(({"checkpoint": kind}, "saved through hooks") for kind in ("loss", "offload")),
        ({"recompute": True}, "loss's own ratio is 0.0e+00 from 1"),
        ({"record_loss": False}, "were not recorded"),
    ],
    ids=name,
)
def test_where_a_test_does_not_apply_the_report_says_so(judge, options, words, taps):
    result = judge(taps=taps, **options)
    assert result.verdict == "parity" and words in said(result), said(result)


@pytest.mark.parametrize("taps", ["rollout", "none"])
def test_a_batch_that_is_reordered_after_the_dit(judge, taps):
    assert judge(taps=taps, loss="reordered", dtype="bfloat16").verdict == "parity"


def test_a_share_of_the_rows(judge):
    assert judge(taps="both", rows=0.6, batch=8).verdict == "parity"
    assert causes(judge(taps="both", rows=0.6, batch=8, fault="shuffled")) == ["old-log-prob"]


def test_only_on_policy_samples_count(judge):
    def after_every_loss(model, optimizer, losses):
        for loss in losses:
            lab.plain_update(model, optimizer, [loss])

    result = judge(taps="rollout", update=after_every_loss)
    assert result.verdict == "parity" and result.loss.ratio.samples == 4


@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, *ARRANGEMENTS[18:20], {"checkpoint": "loss"}], ids=name)
def test_the_run_keeps_its_numbers(tmp_path, options):
    plain = lab.Options(epochs=2, **options)
    expected = lab.train(lab.build(plain), plain).state_dict()
    found = lab.capture(tmp_path / "dump", epochs=2, **options).state_dict()
    assert all(torch.equal(found[key], expected[key]) for key in expected)


def healthy_draw(seed):
    draw = random.Random(seed)
    options = {key: value for each in draw.sample(ARRANGEMENTS, 4) for key, value in each.items()}
    sizes = {"batch": draw.choice([1, 2, 5]), "tokens": draw.choice([2, 16, 300]), "epochs": draw.choice([1, 2])}
    return options | sizes | {"taps": draw.choice(TAPS), "recompute": draw.random() < 0.2, "seed": seed}


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(n, marks=pytest.mark.extended) for n in range(10, 200))])
def test_a_random_healthy_loop_raises_no_alarm(judge, seed):
    result = judge(**healthy_draw(seed))
    assert not result.findings and not result.failures, (healthy_draw(seed), said(result))


def wobbling(size):
    """Moves the output of each pass with grad, and of a checkpoint's first pass, by this share."""

    def wobble(module, arguments, output):
        if not (torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()):
            return output
        noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        return (output * (1 + size * noise)).to(output.dtype)

    return lambda model: model.out.register_forward_hook(wobble)


def past_the_dit(result):
    return [finding.cause for finding in result.findings if finding.site.startswith(("loss.", "step."))]


@pytest.mark.parametrize("taps", TAPS[:2])
@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"fault": "shuffled"}], ids=name)
def test_behind_outputs_that_differ_by_rounding(judge, options, taps):
    def wobble(module, arguments, output):
        # The first passes are the sampler's. Unlike `wobbling`, this moves a recompute without grad too.
        passes.append(None)
        size = 0 if len(passes) <= lab.STEPS else 2**-8
        return output * (1 + size * torch.randn(output.shape, generator=torch.Generator().manual_seed(len(passes))))

    passes = []
    result = judge(taps=taps, prepare=lambda model: model.out.register_forward_hook(wobble), **options)
    assert result.verdict == "mismatch" and result.loss.ratio.judged == 16
    assert past_the_dit(result) == ["old-log-prob"] * ("fault" in options), said(result)


def test_with_no_tap_the_gain_of_the_step_is_read_from_the_loss(judge):
    result = judge(dtype="bfloat16", prepare=wobbling(2**-7), fault="constant", clip=0.9)
    assert past_the_dit(result) == ["old-log-prob"] and "each is 0.2" in said(result), said(result)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.extended] * (n not in (0, 1, 2, 47))) for n in range(200)]
)
def test_a_random_healthy_loop_with_no_tap_raises_no_alarm_behind_rounding(judge, seed):
    options = healthy_draw(seed) | {"taps": "none", "clip": 0.9}
    result = judge(prepare=wobbling(2.0 ** -(6 + seed % 12)), **options)
    assert not past_the_dit(result), (options, said(result))
