"""Gradients and updates in one process: within a run, between two, and against a standard."""

import json

import pytest
import torch

import paritycheck
from paritycheck.errors import InputError
from tests.hooks.support import sd3, sd3_inputs
from tests.loss import lab
from tests.loss.test_ratio import causes, said


def warned(result, words):
    return any(words in warning for warning in result.warnings)


def failed(result, rule, words):
    return result.verdict == "mismatch" and any(one.cause == rule and words in one.summary for one in result.findings)


class Kahan(torch.optim.Optimizer):
    """Sign descent that carries what rounding loses into the next step."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            owed = self.state[weight].setdefault("owed", torch.zeros_like(weight))
            owed -= self.param_groups[0]["lr"] * weight.grad.sign()
            before = weight.clone()
            weight += owed
            owed -= weight - before


def updating(scale=1.0, before_step=lambda model: None):
    def update(model, optimizer, losses):
        for loss in losses:
            (loss * scale).backward()
        before_step(model)
        optimizer.step()
        optimizer.zero_grad()

    return update


def test_a_healthy_update_is_measured_and_not_warned_of(judge):
    norms = []

    def measure(model):
        norms.append(float(torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()))

    result = judge(update=updating(before_step=measure), epochs=2)
    assert (result.verdict, result.warnings) == ("parity", ())
    assert [update.gradient_norm for update in result.loss.updates] == pytest.approx(norms, rel=1e-5)
    assert [(update.update, update.changed, update.changed_in) for update in result.loss.updates] == [
        (1, 1, {}),
        (2, 1, {}),
    ]


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_gradient_that_is_not_finite_and_reaches_the_weights(judge, value):
    result = judge(update=updating(before_step=lambda model: model.out.weight.grad[3, 5].fill_(value)))
    assert (result.verdict, causes(result)) == ("mismatch", ["gradient"]) and "out.weight" in said(result)


def test_a_finite_gradient_whose_square_overflows(judge):
    result = judge(update=updating(before_step=lambda model: model.out.weight.grad[3, 5].fill_(1e30)))
    assert result.verdict == "parity" and result.loss.updates[0].gradient_norm == pytest.approx(1e30)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_gradscaler_skips_is_no_fault_and_its_scale_is_no_part_of_the_norm(judge, fused):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-30)

    def update(model, optimizer, losses):
        for loss in losses:
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    options = {"dtype": "float16", "taps": "rollout", "epochs": 2}
    result = judge(update=update, optimizer=lambda weights: torch.optim.AdamW(weights, fused=fused), **options)
    assert scaler.get_scale() == 1024 and result.verdict == "parity", said(result)
    (taken,) = result.loss.updates
    assert taken.update == 1 and taken.gradient_norm < 10


def test_weights_behind_a_detach(judge):
    result = judge(fault="detached")
    assert failed(result, "untrained-weights", "2 of 10 trained weights had no gradient")
    assert failed(result, "untrained-weights", "blocks.0.gate.weight, blocks.0.gate.bias.")
    assert result.findings[0].site == "blocks.0.gate" and "lab.py" in result.findings[0].places[0].location


@pytest.mark.parametrize("unused", ["never runs", "ends in the last block", "is masked out at the end"])
def test_weights_that_the_output_may_have_no_use_for_get_a_warning(judge, unused):
    def prepare(model):
        if unused == "never runs":
            model.spare = torch.nn.Linear(2, 2)
        elif unused == "ends in the last block":
            model.blocks[1].detached = True
        else:
            model.blocks[1].text, model.norm = torch.nn.Linear(lab.WIDTH, lab.WIDTH), torch.nn.LayerNorm(lab.WIDTH)
            model.blocks[1].register_forward_hook(lambda block, _, out: out + 0 * model.norm(block.text(out)))

    result = judge(prepare=prepare)
    assert result.verdict == "parity" and warned(result, "Either the output has no use for their layers")


def test_a_pad_token_and_a_stored_constant_have_no_gradient_by_right(judge):
    def prepare(model):
        model.pad_token, model.clip_mean = (torch.nn.Parameter(torch.ones(lab.WIDTH)) for _ in range(2))
        model.out.register_forward_hook(lambda _, given, out: torch.where(out > 1e9, model.pad_token, out))

    result = judge(prepare=prepare)
    assert (result.verdict, result.warnings) == ("parity", ()) and "use them: pad_token, clip_mean." in said(result)


def test_an_optimizer_that_never_sees_a_gradient(judge):
    assert failed(judge(update=updating(before_step=lambda model: model.zero_grad())), "no-gradient", "no weight had")
    result = judge(loss="no-advantage")
    assert (result.verdict, result.warnings) == ("parity", ())


@pytest.mark.parametrize(
    ("scale", "rule", "words"), [(2.0**-10, "underflow", "to zero in fp16"), (2.0**-30, "no-gradient", "no weight had")]
)
def test_underflow_in_fp16(judge, scale, rule, words):
    assert failed(judge(dtype="float16", update=updating(scale)), rule, words)
    result = judge(dtype="float16", update=updating(1024))
    assert (result.verdict, result.warnings) == ("parity", ())


def test_weights_behind_a_matrix_of_zeros_are_excused_until_it_has_moved(judge):
    result = judge(prepare=lambda model: torch.nn.init.zeros_(model.out.weight))
    assert not result.warnings


@pytest.mark.parametrize("updates", [1, 2])
def test_loras_a_and_the_last_blocks_text_layers_are_rightly_without_gradient(tmp_path, updates):
    from peft import LoraConfig, get_peft_model

    for run in ("left", "right"):
        model = get_peft_model(sd3(lora=False), LoraConfig(r=2, target_modules=["to_q", "add_q_proj"]))
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
        paritycheck.attach(model, tmp_path / run, side="train")
        for seed in range(updates):
            lab.plain_update(model, optimizer, [model(**sd3_inputs(seed=seed)).sample.square().mean()])
        paritycheck.detach()
    result = paritycheck.compare(tmp_path / "left", tmp_path / "right")
    assert (result.verdict, result.warnings, result.loss.compared_updates) == ("parity", (), updates)


def test_updates_that_round_away_in_bf16_master_weights(judge):
    options = {"dtype": "bfloat16", "rate": 1e-5}
    result = judge(master="bfloat16", **options)
    assert (
        failed(result, "lost-update", "round away in the bf16 master weights") and result.loss.updates[0].changed < 0.1
    )
    result = judge(**options)
    assert not warned(result, "round away")
    assert result.loss.updates[0].changed == 1 and 0.01 < result.loss.updates[0].changed_in["bfloat16"] < 0.1
    assert not warned(judge(master="bfloat16", dtype="bfloat16"), "round away")
    assert warned(judge(dtype="bfloat16", rate=1e-7), "round away in bf16, in which the weights are used")


def test_an_optimizer_that_carries_its_rounding_over_passes(judge):
    result = judge(master="bfloat16", dtype="bfloat16", optimizer=lambda weights: Kahan(weights, 1e-5))
    assert (result.verdict, result.warnings) == ("parity", ()) and "as Kahan sums do" in said(result)


def test_updates_that_round_away_while_the_rate_warms_up(judge):
    def warming_up(weights):
        optimizer = torch.optim.AdamW(weights, lr=1e-2)
        torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1e-3)
        return optimizer

    result = judge(master="bfloat16", dtype="bfloat16", optimizer=warming_up)
    assert result.verdict == "parity" and warned(result, "still warming up"), said(result)


def test_a_rate_that_warms_up_from_zero(judge):
    rates = iter([0, 1e-6, 1e-2])

    def update(model, optimizer, losses):
        optimizer.param_groups[0]["lr"] = next(rates)
        lab.plain_update(model, optimizer, losses)

    result = judge(master="bfloat16", dtype="bfloat16", epochs=3, update=update)
    assert not warned(result, "round away") and result.loss.updates[0].changed is None


def test_a_step_with_a_closure_and_a_step_that_only_makes_the_state(judge):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    def update(model, optimizer, losses):
        get_optimizer_state_dict(model, optimizer)
        optimizer.step(lambda: [loss.backward() for loss in losses])

    result = judge(update=update)
    (taken,) = result.loss.updates
    assert (result.verdict, result.warnings) == ("parity", ()) and taken.gradient_norm > 0 and taken.changed == 1


def test_an_update_by_hand_is_said_not_to_be_checked(judge):
    result = judge(update=lambda model, optimizer, losses: [loss.backward() for loss in losses])
    assert result.verdict == "parity" and "no step of a torch optimizer was recorded" in said(result)


def test_a_compiled_model_is_followed_and_a_compiled_loss_is_noted(tmp_path, monkeypatch):
    options = lab.Options(fault="shuffled")
    model = lab.build(options)
    paritycheck.attach(model, tmp_path / "model")
    lab.train(torch.compile(model, backend="aot_eager"), options)
    paritycheck.detach()
    assert causes(paritycheck.compare(tmp_path / "model")) == ["old-log-prob"]
    monkeypatch.setattr(lab, "objective", torch.compile(lab.objective, backend="aot_eager"))
    lab.capture(tmp_path / "loss")
    result = paritycheck.compare(tmp_path / "loss")
    assert result.verdict == "parity" and "ran under torch.compile" in said(result) and result.loss.updates


def sgd(rate):
    return lambda weights: torch.optim.SGD(weights, lr=rate)


@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize(
    ("change", "cause", "words"),
    [
        ({"update": updating(2)}, "gradient", "In the right run, gradient 2.0 times too large from update 1"),
        ({"update": updating(0.25)}, "gradient", "In the left run, gradient 4.0 times too large from update 1"),
        ({"update": updating(-1)}, "gradient", "The gradients differ by about"),
        ({"loss": "kl-of-means"}, "gradient", "The gradients differ by about"),
        ({"update": updating(0)}, "gradient", "The right run's gradient is zero at update 1"),
        ({"update": updating(1.0001)}, "gradient", "The gradients differ slightly"),
        ({"optimizer": sgd(0.3)}, "update", "In the right run, update 3.0 times too large from update 1"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else None,
)
def test_two_runs_part_at_the_update_and_not_at_a_later_forward(dump, change, cause, words, epochs):
    same = {"optimizer": sgd(0.1), "epochs": epochs}
    result = paritycheck.compare(dump(**same), dump(**same | change))
    assert (result.verdict, causes(result)) == ("mismatch", [cause]) and words in said(result), said(result)


def test_two_equal_runs_and_two_that_differ_before_the_update(dump):
    result = paritycheck.compare(dump(epochs=2), dump(epochs=2))
    assert (result.verdict, result.loss.compared_updates) == ("parity", 2)
    result = paritycheck.compare(dump(), dump(prepare=lambda model: model.out.bias.data.add_(0.5)))
    assert result.verdict == "mismatch" and not {"gradient", "update"} & set(causes(result))
    result = paritycheck.compare(dump(), dump(record_loss=False))
    assert result.verdict == "parity" and "Only one of the runs has its gradients" in said(result)


def test_a_standard_pins_the_gradients_and_an_older_one_does_without(dump, tmp_path):
    standard, doubled = tmp_path / "standard.json", dump(update=updating(2))
    paritycheck.record(dump(), standard=standard)
    assert paritycheck.compare(dump(), standard=standard).verdict == "parity"
    (failure,) = paritycheck.compare(doubled, standard=standard).standard.failures
    assert "from update 1" in failure and "2 times the standard's" in failure
    assert paritycheck.compare(dump(record_loss=False), standard=standard).verdict == "inconclusive"
    pinned = json.loads(standard.read_text())["classes"]
    paritycheck.record(dump(record_loss=False), standard=standard)
    for name, record in json.loads(standard.read_text())["classes"].items():
        assert record == {"digests": pinned[name]["digests"]}
    assert paritycheck.compare(doubled, standard=standard).verdict == "parity"


def test_a_loss_file_that_is_damaged_or_lost_is_never_a_pass(dump):
    folder = dump()
    path = sorted(folder.glob("*/loss-*.json"))[1]
    path.write_bytes(path.read_bytes().replace(b"true", b"false"))
    with pytest.raises(InputError, match="damaged"):
        paritycheck.compare(folder)
    path.unlink()
    assert paritycheck.compare(folder).verdict == "inconclusive"


def test_only_the_windows_of_a_long_run_are_followed(tmp_path):
    options = lab.Options(fault="shuffled", epochs=5)
    model = lab.build(options)
    paritycheck.attach(model, tmp_path / "dump", every=3)
    lab.train(model, options)
    paritycheck.detach()
    result = paritycheck.compare(tmp_path / "dump")
    assert causes(result) == ["old-log-prob"] and result.loss.ratio.samples == 48, said(result)
    assert [update.update for update in result.loss.updates] == [1, 2, 4]
