"""What can be tested of vLLM-Omni's support without the engine. tests/omni runs the engine itself."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import paritycheck
from paritycheck.dump.engines import ENGINES_FILE, silent_engines
from paritycheck.dump.reader import open_dump
from paritycheck.hooks.engines.omni.lora import Sent, _unfolded
from tests.hooks.support import Toy, toy_inputs


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.floats(0.05, 20), st.floats(0.05, 2), st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
def test_b_is_unfolded_exactly_unless_the_layer_holds_another(scale, strength, dtype):
    up = torch.randn(16, 6, generator=torch.Generator().manual_seed(0)).to(dtype)
    held, sent = up * scale * strength, Sent(up, scale, strength)
    assert torch.equal(_unfolded(held, up, sent), up)
    held[3, 2] += 1
    assert (_unfolded(held, up, sent) != up).nonzero().tolist() == [[3, 2]]


def test_an_engine_is_silent_until_a_call_is_captured(out):
    model = Toy()
    paritycheck.attach(model, out)
    (folder,) = open_dump(out).folders
    assert silent_engines(open_dump(out)) == []
    (folder.path / ENGINES_FILE).write_text("vllm-omni\n")
    (sentence,) = silent_engines(open_dump(out))
    assert sentence.startswith(f"vllm-omni ran in process {folder.process.pid}, and no call of a DiT was captured")
    model(*toy_inputs())
    assert silent_engines(open_dump(out)) == []
