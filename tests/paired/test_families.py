"""Families that users add."""

import os
import subprocess
import sys

import pytest

from paritycheck import InputDtypePolicy, InputError
from paritycheck.families.registry import FILES_VARIABLE, family_of
from paritycheck.paired.recipe.load import load_recipe


@pytest.fixture
def add(tmp_path, monkeypatch):
    def add(*texts):
        for number, text in enumerate(texts):
            (tmp_path / f"{number}.toml").write_bytes(text.encode())
        monkeypatch.setenv(FILES_VARIABLE, os.pathsep.join(map(str, sorted(tmp_path.glob("*.toml")))))

    return add


def test_both_implementations_have_one_family():
    assert family_of("diffusers.models.transformers.transformer_wan.WanTransformer3DModel").name == "wan"
    assert family_of("sglang.multimodal_gen.runtime.models.dits.wanvideo.WanTransformer3DModel").name == "wan"
    assert family_of("mine.Unheard") is None


def test_a_file_adds_a_family_that_is_only_compared(add):
    add(
        '\ufeffname = "mine"\r\n\r\nclasses = ["MyDiT"]\r\nrenames = [["^layers", "blocks"]]\r\n'
        'input_scales = {timestep = 1000}\r\npolicy = {latents = "default"}\r\n'
    )
    family = family_of("package.MyDiT")
    assert (family.renames, family.input_scales) == ((("^layers", "blocks"),), {"timestep": 1000})
    assert InputDtypePolicy.for_family("mine") == InputDtypePolicy(latents="default")
    with pytest.raises(InputError, match="mine has no built-in run"):
        load_recipe(None, ["family=mine"])


def test_a_file_builds_on_a_family_and_gets_recipes(add):
    add('name = "tuned"\nbase = "wan"\nincomparable = ["extra"]\npolicy.timestep = "fp32"\nrecipe.rollout.frames = 9')
    recipe, wan = load_recipe("tuned-bf16"), load_recipe("wan-bf16")
    assert (recipe.policy.timestep, recipe.policy.latents) == ("fp32", wan.policy.latents)
    assert (recipe.rollout.frames, recipe.rollout.sde_steps) == (9, wan.rollout.sde_steps)
    assert family_of("WanTransformer3DModel").incomparable[-1] == "extra"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('name = "a"\nclases = ["A"]', "nearest known key is 'classes'"),
        ('name = "a"', "names no DiT"),
        ('name = "a"\nbase = "sd4"', "'sd4' is not a family"),
        ('name = "a"\nbase = "sd3"\nrenames = [["(", ""]]', "not a valid family"),
        ("name = 'a'\nbase = 'sd3'\nrenames = [['a', '\\2']]", "not a valid family"),
        ('name = "a"\nbase = "sd3"\ninput_scales.timestep = 0', "not a valid family"),
    ],
)
def test_a_bad_file_is_named(add, text, message):
    add(text)
    with pytest.raises(InputError, match=rf"0\.toml.*{message}"):
        family_of("A")


@pytest.mark.parametrize(
    ("target", "said"), [("MINE", "mine"), ("ABSENT", "Repair or uninstall"), ("Family", "Point it")]
)
def test_a_package_adds_a_family(tmp_path, target, said):
    (tmp_path / "my_family.py").write_text(
        "from paritycheck.families import Family\nMINE = Family(name='mine', classes=('MyDiT',))"
    )
    info = tmp_path / "my_family-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: my-family\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[paritycheck.families]\nmine = my_family:{target}\n")
    code = "from paritycheck.families.registry import family_of; print(family_of('x.MyDiT').name)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert said in (done.stdout if target == "MINE" else done.stderr)


def test_a_file_holds_on_every_engine_over_what_its_base_says_of_each(add):
    add('name = "tuned"\nbase = "qwen-image"\nincomparable = ["extra"]')
    family = family_of("QwenImageTransformer2DModel")
    assert family.on("sglang").input_scales == {"timestep": 1000}
    assert (family.on("vllm-omni").input_scales, family.on("vllm-omni").incomparable) == ({}, ("extra",))
    assert family_of("FluxTransformer2DModel").on("vllm-omni") is None
