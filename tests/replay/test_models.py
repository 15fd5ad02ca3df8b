"""Rebuilding the model, and what cannot be replayed."""

import copy
import json
import sys
from unittest import mock

import pytest
import torch
from diffusers import SD3Transformer2DModel

from paritycheck import compare
from tests.replay import own_model
from tests.replay.kernels import KERNELS, USUAL, attention, change_output, gain, patch
from tests.replay.lab import Lab, run_both

BLOCK = "transformer_blocks.0"
OWN = "tests.replay.own_model:Looped"


def own_pair(out, dtype=torch.bfloat16, fault=None):
    torch.manual_seed(0)
    train = own_model.Looped().to(dtype)
    rollout = copy.deepcopy(train)
    rollout.mixer.eager = True
    if fault:
        fault(rollout)
    return run_both(out, train, rollout, own_model.inputs(dtype))


def second_call_alone(model):
    factors = iter([1.0, 1.01])
    change_output("mixer.out", lambda x: (x.float() * next(factors)).to(x.dtype))(model)


def ignore_mask(model):
    patch(model.mixer, lambda mixer, x, mask, strength: type(mixer).forward(mixer, x, 0 * mask, strength=strength))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_model_of_no_library_is_replayed_when_it_is_named(tmp_path, dtype):
    assert compare(own_pair(tmp_path, dtype), accept="rounding", model=OWN).verdict == "equivalent"


@pytest.mark.parametrize(
    ("fault", "site", "words"), [(second_call_alone, "mixer.out", "mixer.out#2"), (ignore_mask, "mixer", "off by")]
)
def test_its_faults_are_found(tmp_path, fault, site, words):
    finding = compare(own_pair(tmp_path, fault=fault), accept="rounding", model=OWN).findings[0]
    assert (finding.site, finding.accepted, words in finding.summary) == (site, False, True)


def test_a_dump_cannot_name_code_to_run(tmp_path):
    dump = own_pair(tmp_path)
    with mock.patch.dict(sys.modules):
        del sys.modules["tests.replay.own_model"]
        result = compare(dump, accept="rounding")
        assert "tests.replay.own_model" not in sys.modules
    assert (result.verdict, "Give --model MODULE:CLASS" in result.doubts[0]) == ("inconclusive", True)
    assert not any(site.accepted for site in result.sites)


def test_the_wrong_model_settles_nothing(tmp_path):
    assert compare(own_pair(tmp_path), accept="rounding", model="torch.nn:Identity").verdict == "inconclusive"


@pytest.mark.parametrize("config", ["", json.dumps({"num_layers": 5})], ids=["none", "wrong"])
def test_a_dump_without_a_config_is_rebuilt_from_its_modules(tmp_path, config):
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "caption_projection_dim": 32, "pos_embed_max_size": 6}
    train = SD3Transformer2DModel(
        8,
        num_layers=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        qk_norm="rms_norm",
        dual_attention_layers=(0,),
        **sizes,
    ).bfloat16()
    KERNELS["split bias"](rollout := copy.deepcopy(train))
    shapes = {"hidden_states": (16, 8, 8), "encoder_hidden_states": (5, 16), "pooled_projections": (16,)}
    inputs = {name: torch.randn(1, *shape).bfloat16() for name, shape in shapes.items()} | {
        "timestep": torch.tensor([500.0])
    }
    with mock.patch("paritycheck.hooks.model.config.json", mock.Mock(dumps=lambda *_, **__: config)):
        dump = run_both(tmp_path, train, rollout, inputs)
    assert compare(dump, accept="rounding").verdict == "equivalent"


@pytest.mark.parametrize(("other", "verdict"), [(1.05, "equivalent"), (1.1, "inconclusive")])
def test_code_that_both_sides_add_to_the_model_must_be_the_same(tmp_path, other, verdict):
    lab = Lab("attention in fp32", blocks=1)
    attention(lab.train.dit, gain=1.05)
    attention(lab.rollout.dit, gain=other)
    assert lab.judge(tmp_path).verdict == verdict


def test_blocks_that_were_not_recorded_are_inconclusive(tmp_path):
    result = Lab(*USUAL, blocks=3).judge(tmp_path, sites=["pos_embed", "proj_out"])
    assert (result.verdict, "without --sites" in result.doubts[0]) == ("inconclusive", True)


def transformer(name, pretrained, implementation, dtype):
    import transformers

    torch.manual_seed(0)
    options = {"attn_implementation": implementation}
    if pretrained:
        return transformers.AutoModel.from_pretrained(name, dtype=dtype, **options).eval()
    config = transformers.ViTConfig(
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=128,
        image_size=64,
        initializer_range=0.2,
    )
    return transformers.AutoModel.from_config(config, **options).to(dtype).eval()


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.extended)], ids=str)
@pytest.mark.parametrize("pretrained", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_a_vit_with_eager_attention(tmp_path, pretrained, dtype):
    train, rollout = (transformer("google/vit-base-patch16-224", pretrained, kind, dtype) for kind in ("sdpa", "eager"))
    size = train.config.image_size
    # Smooth, as a photograph is, with some texture.
    picture = torch.nn.functional.interpolate(torch.randn(1, 3, 7, 7), size, mode="bicubic") / 2
    inputs = {"pixel_values": (picture + torch.randn(1, 3, size, size) / 10).to(dtype)}
    assert compare(run_both(tmp_path / "clean", train, rollout, inputs), accept="rounding").verdict == "equivalent"

    modules = dict(rollout.named_modules())
    attentions = [path for path, module in modules.items() if hasattr(module, "scaling")]
    linears = [path for path, module in modules.items() if isinstance(module, torch.nn.Linear)]
    modules[attention_path := attentions[len(attentions) // 2]].scaling *= 1.05
    found = compare(run_both(tmp_path / "one", train, rollout, inputs), accept="rounding").standing
    assert [finding.site for finding in found] == [attention_path]
    # With a few tokens, a fault in attention may pass for the effect of an earlier one.
    gain(linears[3])(rollout)
    found = compare(run_both(tmp_path / "two", train, rollout, inputs, values="all"), accept="rounding").findings
    assert [finding.site for finding in found if not finding.accepted] == [linears[3], attention_path]


@pytest.mark.extended
def test_a_pretrained_t5_with_its_outliers_and_padding(tmp_path):
    import transformers

    name = "google-t5/t5-small"
    train, rollout = (
        transformers.T5EncoderModel.from_pretrained(name, dtype=torch.bfloat16, attn_implementation=kind).eval()
        for kind in ("sdpa", "eager")
    )
    prompts = ["A red cube on a blue sphere, in soft light, photographed from above with a wide lens.", "A cat."]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(prompts, padding=True, return_tensors="pt")
    inputs = {"inputs_embeds": train.shared(tokens.input_ids).detach(), "attention_mask": tokens.attention_mask}
    result = compare(run_both(tmp_path / "clean", train, rollout, inputs), accept="rounding")
    assert result.verdict == "equivalent"

    attention_path, linear = "encoder.block.2.layer.0.SelfAttention", "encoder.block.4.layer.1.DenseReluDense.wo"
    rollout.get_submodule(attention_path).scaling *= 1.05
    gain(linear)(rollout)
    found = compare(run_both(tmp_path / "faulty", train, rollout, inputs), accept="rounding").findings
    assert [finding.site for finding in found if not finding.accepted] == [attention_path, linear]


@pytest.mark.parametrize("kinds", [("sdpa", "eager"), ("eager", "sdpa")])
def test_each_kernel_may_have_its_own_form_of_mask(tmp_path, kinds):
    import transformers

    def encoder(kind):
        torch.manual_seed(0)
        sizes = {"vocab_size": 8, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
        return transformers.T5EncoderModel(transformers.T5Config(**sizes, attn_implementation=kind)).bfloat16().eval()

    models = [*map(encoder, kinds)]
    inputs = {"inputs_embeds": torch.randn(1, 12, 32).bfloat16(), "attention_mask": (torch.arange(12) < 7)[None].long()}
    assert compare(run_both(tmp_path, *models, inputs), accept="rounding").verdict == "equivalent"
