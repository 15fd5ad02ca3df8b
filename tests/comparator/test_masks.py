"""A trainer that pads its prompts and masks the padding, against a rollout that does neither."""

import copy

import torch
from torch import nn

import paritycheck


class Dit(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, hidden_states, encoder_hidden_states, timestep, encoder_hidden_states_mask=None):
        image = self.embed(hidden_states * timestep)
        if encoder_hidden_states_mask is not None:
            encoder_hidden_states = encoder_hidden_states[:, encoder_hidden_states_mask[0].bool()]
        return self.out(image + encoder_hidden_states.mean(1, keepdim=True))


def test_the_padded_input_comes_before_its_mask(tmp_path):
    torch.manual_seed(0)
    train, latent, text, timestep = Dit(), torch.randn(1, 40, 8), torch.randn(1, 5, 8), torch.ones(1)
    rollout = copy.deepcopy(train)
    rollout.embed.register_forward_hook(lambda module, args, output: output * (1 + 2**-22))
    try:
        paritycheck.attach(rollout, tmp_path, side="rollout", values="all")
        paritycheck.attach(train, tmp_path, side="train", values="all")
        with torch.no_grad():
            rollout(latent, text, timestep)
        train(latent, nn.functional.pad(text, (0, 0, 0, 2)), timestep, (torch.arange(7) < 5)[None].long())
    finally:
        dump = paritycheck.detach()
    assert [(finding.cause, finding.site) for finding in paritycheck.compare(dump).findings[:2]] == [
        ("padding", "input.encoder_hidden_states"),
        ("padding", "input.encoder_hidden_states_mask"),
    ]
