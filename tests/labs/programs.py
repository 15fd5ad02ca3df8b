"""The loop with something more around it. Each of these runs in a child, and imports what it needs there."""

import contextlib

import paritycheck


def with_stray(mode, *, place, kind="warm-up", name=None, **options):
    """A forward that replays no rollout, at one of the loop's hooks. With `name`, it runs under that label."""
    import torch

    from tests.labs import loop

    o = loop.options(**options)

    def stray(at, model, optimizer, _):
        if at != place or mode == "rollout":
            return
        x, cond, pooled = torch.randn(2, 4, o.size, o.size), torch.randn(2, 6, 16), torch.randn(2, 8)
        with torch.set_grad_enabled(kind == "with grad"), paritycheck.label(name) if name else contextlib.nullcontext():
            for timestep in (1000.0, 600.0, 200.0) if kind == "validation" else (1000.0,):
                loop.predict(model, o, x + torch.randn_like(x), torch.full((2,), timestep), cond, pooled)

    return loop.run(mode, hook=stray, **options)


def saving_optimizer_state(mode, **options):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    from tests.labs import loop

    def save(at, model, optimizer, _):
        if at == "before_train":
            get_optimizer_state_dict(model, optimizer)

    return loop.run(mode, hook=save, **options)


def with_grad_pass_unguided(mode, **options):
    """The recompute has both CFG branches, and the pass with grad has one."""
    import torch

    from tests.labs import loop

    predict = loop.predict
    loop.predict = lambda *args, g=None, bug=None: predict(*args, g, "no_cfg" if torch.is_grad_enabled() else None)
    return loop.run(mode, **options)


def with_negative_branch_detached(mode, **options):
    import torch

    from tests.labs import loop

    def predict(model, o, x, t, c, p, g=None, bug=None):
        single = loop.options(cfg=None)
        with torch.no_grad():
            negative = whole(model, single, x, t, torch.zeros_like(c), torch.zeros_like(p))
        return negative + o.g * (whole(model, single, x, t, c, p) - negative)

    whole, loop.predict = loop.predict, predict
    return loop.run(mode, **options)


def with_own_generator(mode, *, name=None, **options):
    """The sampler draws from a generator of its own, which nobody else can see."""
    import torch

    from tests.labs import loop

    generator = torch.Generator().manual_seed(5)
    torch.randn_like = lambda x: torch.randn(x.shape, generator=generator)
    loop.sample = paritycheck.label(name)(loop.sample) if name else loop.sample
    return loop.run(mode, **options)


def with_swapped_reference(mode, *, name=None, restore=True, **options):
    """A KL reference made by swapping the parameters, after each backward."""
    import torch

    from tests.labs import loop

    replay = loop.replay

    def replay_both(model, *args):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        saved = [weight.data.clone() for weight in weights]
        with torch.no_grad(), paritycheck.label(name) if name else contextlib.nullcontext():
            for weight, policy in zip(weights, saved, strict=True):
                weight.data.copy_(policy * 0.5)
            replay(model, *args)
            for weight, policy in zip(weights, saved, strict=True) if restore else ():
                weight.data.copy_(policy)
        return replay(model, *args)

    loop.replay = replay_both
    return loop.run(mode, **options)


def with_model(mode, *, change, side=None, **options):
    """The model of one side, or of both, is changed before the run."""
    import torch

    from tests.labs import loop

    model = loop.build(loop.options(**options))
    for name, weight in model.named_parameters():
        if change in ("zero B", "zero B and half scale") and "lora_B" in name:
            weight.data.zero_()
        elif side in (None, mode) and weight.requires_grad and change in ("stale", "NaN"):
            weight.data += 0.5 if change == "stale" else torch.nan
    layer = model.base_model.model.transformer_blocks[1].attn.to_v
    if side == mode and change == "one zero B":
        layer.lora_B["default"].weight.data.zero_()
    if side == mode and change == "transposed":
        layer.base_layer.weight.data = layer.base_layer.weight.data.T.contiguous()
    for module in model.modules():
        if side == mode and change == "zero B and half scale" and hasattr(module, "scaling"):
            module.scaling["default"] /= 2
    return loop.run(mode, model=model, **options)


def noising_afresh(mode, *, ahead=False, **options):
    """NFT's shape: an old policy without grad, then the policy, on the final latent with new noise."""
    import torch

    from tests.labs import loop

    o = loop.options(**options)
    model = loop.build(o)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    data = loop.sample(model, o, 0)

    def old_policy(sigma):
        x = (1 - sigma) * data["x"][:, -1] + sigma * torch.randn_like(data["x"][:, -1])
        inputs = x, (sigma * 1000).repeat(o.B), data["c"], data["p"]
        with torch.no_grad():
            return inputs, loop.predict(model, o, *inputs)

    passes = map(old_policy, loop.sigmas(o)[:-1])
    for inputs, old in list(passes) if ahead else passes:
        (loop.predict(model, o, *inputs) - old - 1).square().mean().backward()
    optimizer.step()


def under_one_autocast(mode, *, clear, **options):
    """The whole loop runs in one autocast block, and samples with a copy of the model, as an engine would."""
    import copy

    import torch

    from tests.labs import loop

    sample = loop.sample

    def sample_with_a_copy(model, *args):
        with paritycheck.label("rollout"):
            return sample(copy.deepcopy(model).requires_grad_(False), *args)

    def after_each_epoch(at, *_):
        if clear and at == "end":
            torch.clear_autocast_cache()

    loop.sample = sample_with_a_copy
    with torch.autocast("cpu", torch.bfloat16):
        return loop.run(mode, hook=after_each_epoch, **options)


def evaluating_an_ema(mode, *, restore, **options):
    """After the rollout, an evaluation runs on other weights. A copy of the model samples, as an engine would."""
    import copy

    import torch

    from tests.labs import loop

    sample, o = loop.sample, loop.options(**options)
    loop.sample = paritycheck.label("rollout")(lambda model, *args: sample(copy.deepcopy(model), *args))

    @torch.no_grad()
    def evaluate(at, model, *_):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        for factor in (1, 0.5, *[2] * restore) if at == "before_train" else ():
            for weight in weights:
                weight.mul_(factor)
            sample(model, o, 999)

    return loop.run(mode, hook=evaluate, **options)


def with_other_optimizer(mode, *, rate, **options):
    from tests.labs import loop

    def set_rate(at, model, optimizer, _):
        optimizer.param_groups[0]["lr"] = rate

    return loop.run(mode, hook=set_rate, **options)
