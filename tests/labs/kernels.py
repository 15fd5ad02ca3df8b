"""Passes that round differently from each other, as nearly all do on a GPU."""

import random
import sys

import torch

# Which passes get the other kernel. With "any", each product adds up in an order of its own, as atomics do.
KINDS = ["sampler", "no_grad", "any"]


def _in_sampler():
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "sample":
        frame = frame.f_back
    return frame is not None


def use(kind):
    """For the rest of this process, those passes add up each linear layer's products in two parts."""
    linear, chance = torch.nn.functional.linear, random.Random(0)

    def in_parts(x, weight, bias=None):
        if (kind == "sampler" and not _in_sampler()) or (kind == "no_grad" and torch.is_grad_enabled()):
            return linear(x, weight, bias)
        at, result = chance.randrange(1, x.shape[-1]) if kind == "any" else x.shape[-1] // 2, linear(x, weight, bias)
        with torch.no_grad():
            error = linear(x[..., :at], weight[:, :at]) + linear(x[..., at:], weight[:, at:], bias) - result
        return result + error

    if kind:
        torch.nn.functional.linear = in_parts
