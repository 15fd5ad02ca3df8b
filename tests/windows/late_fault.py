"""A recipe's `train.plugin`: the trainer begins to round its timestep at the sixth rollout."""

import itertools

CALLS_A_ROLLOUT = 4 * 3 * 2


def round_timestep(model):
    calls = itertools.count()

    def change(module, args, kwargs):
        if next(calls) >= 5 * CALLS_A_ROLLOUT:
            return args, kwargs | {"timestep": kwargs["timestep"].bfloat16().to(kwargs["timestep"].dtype)}

    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    model.register_forward_pre_hook(change, with_kwargs=True)
