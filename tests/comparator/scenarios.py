"""Runs of the lab, each with one change. `python -m tests.comparator.scenarios OUT [NAME]...` dumps them."""

import copy
import gc
import importlib
import itertools
import multiprocessing
import sys
from pathlib import Path

import torch
from peft.tuners.lora import LoraLayer
from torch.nn import functional

import paritycheck
from tests.comparator.lab import Lab, sigma_table

BLOCK, LATER = "transformer_blocks.0", "transformer_blocks.1"
ISLAND = "time_text_embed.timestep_embedder.linear_1"
SCENARIOS = {}


def scenario(plant):
    SCENARIOS[plant.__name__] = plant
    return plant


def edit(name, side, argument, change):
    SCENARIOS[name] = lambda lab: getattr(lab, side).edits.update({argument: change})


def setting(name, side, **values):
    SCENARIOS[name] = lambda lab: vars(getattr(lab, side) if side else lab).update(values)


def combined(name, *parts):
    SCENARIOS[name] = lambda lab: [SCENARIOS[part](lab) for part in parts]


def adapters(side):
    return [module for module in side.dit.modules() if isinstance(module, LoraLayer)]


def chop(x):
    return (x.view(torch.int32) >> 16 << 16).view(torch.float32)


def in_parts(linear, x, count):
    parts = zip(x.chunk(count, -1), linear.weight.chunk(count, -1), strict=True)
    return sum(functional.linear(part, weight, linear.bias / count) for part, weight in parts)


setting("clean", None)
setting("digests_only", None, values="boundary")
setting("untapped", None, tapped=False)
setting("two_rollouts", None, rollouts=2)
setting("two_updates", None, updates=2)
setting("one_model", None, one_model=True, rollouts=2)
setting("bare_std", "train", variant="bare std")
setting("half_of_the_rows", None, options={"rows": 0.5})
setting("with_ops", None, options={"ops": [f"{LATER}.attn.norm_k"]})
setting("other_seed", None, seed=lambda seed, round_: seed + 7)
setting("same_seeds_again", None, rollouts=2, seed=lambda seed, round_: seed)
setting("no_sync", None, rollouts=2, sync=lambda: None)
combined("no_sync_same_seeds", "no_sync", "same_seeds_again")

edit("timestep_whole", "train", "timestep", lambda t: t.long())
edit("timestep_in_other_units", "train", "timestep", lambda t: t / 1000)
edit("timestep_through_half_sigma", "train", "timestep", lambda t: (t / 1000).half().float() * 1000)
edit("timestep_of_the_next_step", "train", "timestep", lambda t: torch.where(t == 1000, sigma_table()[1] * 1000, t))
edit("timestep_of_another_shift", "train", "timestep", lambda t: 1000 * 2 * t / (3000 - t))
edit("timestep_cast_in_rollout", "rollout", "timestep", lambda t: t.half())
edit("cond_two_casts", "train", "encoder_hidden_states", lambda x: x.half().bfloat16())
edit("cond_cast_in_rollout", "rollout", "encoder_hidden_states", lambda x: x.half().float())
edit("cond_chopped", "train", "encoder_hidden_states", chop)
edit("cond_noisy", "train", "encoder_hidden_states", lambda x: x + 0.03 * x.roll(1, -1))
edit("cond_padded", "train", "encoder_hidden_states", lambda x: functional.pad(x, (0, 0, 0, 3)))
edit("cond_padded_in_rollout", "rollout", "encoder_hidden_states", lambda x: functional.pad(x, (0, 0, 0, 2)))
edit("cond_in_another_order", "train", "encoder_hidden_states", lambda x: x.roll(2, 1))
edit("pooled_harmless", "train", "pooled_projections", lambda x: x.bfloat16())
edit("latents_scaled", "train", "hidden_states", lambda x: x * 1.5305)
edit("latents_transposed", "train", "hidden_states", lambda x: x.transpose(-1, -2).contiguous())
edit("latents_fp8", "train", "hidden_states", lambda x: x.to(torch.float8_e4m3fn).to(x.dtype))

setting("other_dtype", "train", dtype=torch.float16)
setting("guidance", "train", guidance=3.5)
setting("guidance_in_rollout", "rollout", guidance=7.0)
setting("cfg_formula", "train", guide=lambda pos, neg: 4.5 * pos + (1 - 4.5) * neg)
setting("cfg_in_fp32", "train", guide=lambda pos, neg: neg.float() + 4.5 * (pos.float() - neg.float()))
setting("branches_swapped", "train", branches=("neg", "pos"))
setting("no_negative_branch", "train", branches=("pos",))
setting("shift", "train", sigmas=sigma_table(2.0))
setting("sigmas_rounded", "train", sigmas=sigma_table().bfloat16().float())
setting("noise_level", "train", noise_level=0.8)
setting("step_type", "train", variant="cps")
setting("mean_reordered", "train", variant="reordered")
setting("mean_in_half", "train", variant="half")
setting("log_prob_without_constants", "rollout", variant="no constants")
setting("next_latent_rounded", "train", scored=lambda x: x.to(torch.float8_e4m3fn).float())


@scenario
def fp32(lab):
    lab.train.dtype = lab.rollout.dtype = torch.float32


@scenario
def larger_batches(lab):
    fp32(lab)
    lab.train.batch, lab.train.joint = 4, True


@scenario
def joint_on_both_sides(lab):
    lab.train.joint = lab.rollout.joint = True


@scenario
def other_passes(lab):
    """A recompute of old log-probs, a reference pass with the adapter off, and one with another model."""
    other = copy.deepcopy(lab.train.model)
    torch.nn.init.zeros_(other.base_model.model.proj_out.weight)

    @torch.no_grad()
    def passes(rows):
        paritycheck.attach(other, side=None if lab.one_model else "train")
        policy = lab.train.model
        for row in rows:
            lab.score([row])
            with policy.disable_adapter():
                lab.score([row])
            lab.train.model = other
            lab.score([row])
            lab.train.model = policy

    lab.before_update = passes


@scenario
def critic_steps_first(lab):
    """Another model's optimizer makes no row off-policy."""
    critic = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)
    lab.before_update = lambda rows: optimizer.step()


@scenario
def fresh_noise(lab):
    lab.trained = lambda rows: [row | {"latent": torch.randn_like(row["latent"])} for row in rows]


@scenario
def one_stranger(lab):
    lab.trained = lambda rows: [*rows, rows[0] | {"latent": torch.randn_like(rows[0]["latent"])}]


@scenario
def conds_mixed_up(lab):
    other = {id(cond): lab.conds[1 - i] for i, cond in enumerate(lab.conds)}
    lab.trained = lambda rows: [row | {"cond": other[id(row["cond"])]} for row in rows if row["step"]]


@scenario
def weight_rounded(lab):
    weight = lab.rollout.module(f"{LATER}.attn.norm_q").weight
    weight.data = weight.data.half().float()


@scenario
def weight_fp8(lab):
    weight = lab.rollout.module(f"{BLOCK}.ff.net.2").weight
    weight.data = weight.data.to(torch.float8_e4m3fn).float()


@scenario
def weight_other(lab):
    lab.train.module(f"{LATER}.ff.net.2").bias.data += 0.1


@scenario
def weight_transposed(lab):
    weight = lab.rollout.module(f"{LATER}.attn.to_out.0").weight
    weight.data = weight.data.T.contiguous()


@scenario
def adapter_partly_bound(lab):
    attention = lab.rollout.module(f"{LATER}.attn")
    attention.to_k = attention.to_k.base_layer


@scenario
def adapter_permuted(lab):
    attention = lab.rollout.module(f"{BLOCK}.attn")
    attention.to_k.lora_B, attention.to_v.lora_B = attention.to_v.lora_B, attention.to_k.lora_B


@scenario
def adapter_scale_folded(lab):
    for layer in adapters(lab.rollout):
        layer.lora_B["default"].weight.data *= 3


@scenario
def adapter_alpha(lab):
    lab.rollout.module(f"{LATER}.attn.to_v").scaling["default"] = 0.5


@scenario
def adapter_merged(lab):
    lab.rollout.model.merge_adapter()


@scenario
def adapter_merged_and_unloaded(lab):
    lab.rollout.model.base_model.merge_and_unload()


@scenario
def dropout(lab):
    lab.train.module(f"{BLOCK}.ff.net.1").p = 0.1


@scenario
def adapter_dropout(lab):
    lab.train.module(f"{BLOCK}.attn.to_v").lora_dropout["default"] = torch.nn.Dropout(0.1)


@scenario
def other_eps(lab):
    lab.train.module(f"{LATER}.attn.norm_q").eps = 1e-2


@scenario
def norm_rounds_twice(lab):
    norm = lab.train.module(f"{LATER}.attn.norm_k")

    def forward(x):
        scaled = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + norm.eps)
        return scaled.to(x.dtype).float() * norm.weight

    norm.forward = forward


@scenario
def linear_in_fp32(lab):
    linear = lab.rollout.module(f"{BLOCK}.ff.net.2")

    def forward(x):
        with torch.autocast("cpu", enabled=False):
            return functional.linear(x.float(), linear.weight, linear.bias)

    linear.forward = forward


@scenario
def linear_in_halves(lab):
    linear = lab.train.module(f"{BLOCK}.ff.net.2")
    linear.forward = lambda x: in_parts(linear, x, 2)


@scenario
def batches_sum_in_halves(lab):
    """Which real kernels depend on the batch varies with the CPU. This one always does."""
    lab.train.batch = 2
    for side in (lab.train, lab.rollout):
        linear = side.module(ISLAND)
        linear.forward = lambda x, linear=linear: in_parts(linear, x, len(x))


@scenario
def block_cache(lab):
    """Every call but a trajectory's first leaves a block out."""
    block, timesteps = lab.rollout.module(BLOCK), []
    lab.rollout.edits["timestep"] = lambda timestep: timesteps.append(timestep) or timestep

    def forward(hidden_states, encoder_hidden_states, **others):
        if timesteps[-1] < 1000:
            return encoder_hidden_states, hidden_states
        return type(block).forward(block, hidden_states, encoder_hidden_states, **others)

    block.forward = forward


@scenario
def feed_forward_skipped(lab):
    """Its layers lie in a list, which is never called. The trainer leaves them out of every other call."""
    layer, runs = lab.train.module(f"{LATER}.ff"), itertools.cycle([True, False])
    layer.forward = lambda x: type(layer).forward(layer, x) if next(runs) else torch.zeros_like(x).bfloat16()


@scenario
def island_in_the_trainer(lab):
    """The trainer keeps a layer and its weights in fp32, where the rollout has both in bf16."""
    linear = lab.train.module(ISLAND)

    def forward(x):
        with torch.autocast("cpu", enabled=False):
            return functional.linear(x.float(), linear.weight, linear.bias)

    linear.forward = forward
    lab.rollout.module(ISLAND).bfloat16()


@scenario
def adapter_copied_once(lab):
    lab.rollouts = 2
    layer = lab.rollout.module(f"{BLOCK}.attn.to_q")
    kept = layer.lora_B["default"].weight.detach().clone()
    layer.lora_B["default"].forward = lambda x: functional.linear(x, kept)


@scenario
def output_bent(lab):
    lab.train.module(f"{LATER}.ff.net.0.proj").register_forward_hook(lambda _, __, output: output + output.roll(1, -1))


@scenario
def work_between_children(lab):
    block = lab.train.module(BLOCK)
    block.norm2.register_forward_pre_hook(lambda _, args: (args[0] + args[0].roll(1, 1),))


combined("stacked_cast_scale_cfg", "timestep_whole", "adapter_alpha", "guidance")
combined("stacked_harmless_kernel_shift", "pooled_harmless", "norm_rounds_twice", "shift")
combined("stacked_padding_dropout_weight", "cond_padded", "dropout", "weight_other")
combined("fault_behind_rounding", "fp32", "linear_in_halves", "output_bent")
combined("one_model_with_other_passes", "one_model", "other_passes")
combined("one_model_untapped", "one_model", "other_passes", "untapped")
combined("one_model_with_a_cast", "one_model", "other_passes", "untapped", "cond_chopped")
combined("critic_and_a_fault", "critic_steps_first", "weight_other")
combined("weight_rounded_digests_only", "weight_rounded", "digests_only")
combined("kernel_digests_only", "norm_rounds_twice", "digests_only")
combined("kernel_with_ops", "norm_rounds_twice", "with_ops")
setting("rough_root", "rollout", variant="rough root")
combined("bare_std_and_a_rough_root", "bare_std", "rough_root")
combined("trainer_alone", "other_passes", "untapped")
combined("clean_again", "clean")


def _run(name, out):
    lab = Lab()
    SCENARIOS[name](lab)
    lab.run(out / name)


def _fork(name, out):
    # A process has one capture, so each run gets its own; forking spares it the imports.
    process = multiprocessing.get_context("fork").Process(target=_run, args=(name, out))
    process.start()
    return process


if __name__ == "__main__":
    torch.set_num_threads(1)
    # Do the lazy imports and the first-use set-up once, before the forks.
    Lab().train_for_rounds()
    importlib.import_module("paritycheck.hooks.install")
    gc.freeze()
    names = sys.argv[2:] or list(SCENARIOS)
    for start in range(0, len(names), 2):
        for process in [_fork(name, Path(sys.argv[1])) for name in names[start : start + 2]]:
            process.join()
            assert process.exitcode == 0
