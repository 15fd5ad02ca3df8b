import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh

from paritycheck import InputError
from paritycheck.precision import apply_fsdp2, autocast, wrap_plan
from paritycheck.precision.wrap import gather_dtypes

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(4))
        self.norm = nn.RMSNorm(4)
        self.to_out = nn.ModuleList([nn.Linear(4, 4)])

    def forward(self, x):
        return self.to_out[0](self.norm(x + self.table))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(4))
        self.embed = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.blocks = nn.ModuleList([Block(), Block()])
        self.register_buffer("positions", torch.randn(4))

    def forward(self, x):
        x = self.embed(x) * self.gain + self.positions
        for block in self.blocks:
            x = block(x)
        return x


def with_lora():
    return get_peft_model(Model(), LoraConfig(r=2, target_modules=["to_out.0"]))


def checkpointed():
    model = Model()
    model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
    return model


def outline(model, rules=()):
    return [(unit.path, unit.dtype) for unit in wrap_plan(model, "bf16", rules)]


BLOCKS = [("blocks.0", BF16), ("blocks.1", BF16), ("", BF16)]


@pytest.mark.parametrize("make", [Model, with_lora, checkpointed])
@pytest.mark.parametrize(
    ("rules", "plan"),
    [
        ({}, BLOCKS),
        ({"embed": "fp32"}, [("embed", FP32), *BLOCKS]),
        ({"blocks.0.norm.weight": "fp32"}, [("blocks.0.norm", FP32), *BLOCKS]),
        ({"blocks.0.to_out": "fp16"}, [("blocks.0.to_out.0", FP16), *BLOCKS]),
        ({"blocks.1": FP32}, [("blocks.0", BF16), ("blocks.1", FP32), ("", BF16)]),
        ([("embed", "fp32"), ("embed.1", "default")], [("embed.0", FP32), *BLOCKS]),
        ([("embed.1", "default"), ("embed", "fp32")], [("embed", FP32), *BLOCKS]),
        ({"gain": "fp32"}, [("embed", BF16), *BLOCKS[:2], ("", FP32)]),
    ],
)
def test_one_plan_for_bare_and_wrapped_models(make, rules, plan):
    model = make()
    assert outline(model, rules) == plan
    assert wrap_plan(model, "bf16", rules)[-1].module is model


def test_a_rule_that_matches_nothing_is_an_error():
    with pytest.raises(InputError, match=r"'base_model\.model\.embed' matches no parameter.*before LoRA"):
        outline(with_lora(), {"base_model.model.embed": "fp32"})


def test_a_module_cannot_be_gathered_in_two_dtypes():
    with pytest.raises(InputError, match=r"parameters of embed\.0 different dtypes"):
        outline(Model(), {"embed.0.bias": "fp32"})


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


PATTERNS = ["gain", "embed", "embed.1", "*.norm", "*.table", "blocks.1", "*.to_out.0", "*.lora_A", "blocks.*"]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(PATTERNS), st.sampled_from(["fp32", "bf16"])), max_size=4))
def test_the_forward_sees_each_parameter_in_its_rules_dtype(mesh, rules):
    model = with_lora()
    wanted, seen = gather_dtypes(model, "bf16", rules), {}
    apply_fsdp2(model, "bf16", rules, mesh=mesh)
    for path, module in model.named_modules():

        def look(module, args, path=path):
            seen.update({f"{path}.{name}": weight.dtype for name, weight in module.named_parameters(recurse=False)})

        module.register_forward_pre_hook(look)
    with autocast("cpu", "bf16"):
        model(torch.randn(3, 4)).sum().backward()
    assert seen == wanted


def test_inputs_and_buffers_are_left_alone(mesh):
    model, entered = Model(), []
    apply_fsdp2(model, "fp16", mesh=mesh, master_dtype="bf16", reduce_dtype="fp32")
    assert {weight.dtype for weight in model.parameters()} == {BF16}
    for module in (model.embed, model.blocks[0].norm):
        module.register_forward_pre_hook(lambda module, args: entered.append(args[0].dtype))
    with autocast("cpu", "fp16"):
        model(torch.randn(3, 4))
    assert entered == [FP32, FP32]
    assert model.positions.dtype == FP32
