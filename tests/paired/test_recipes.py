import json
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paritycheck import InputError
from paritycheck.paired.recipe.load import KEYS, built_in_recipes, load_recipe, recipe_text

RECIPE = 'dtype = "bf16"\nseed = 3\n\n[policy]\ntimestep = "default"\n\n[train.gather]\n"*.norm_q" = "fp32"\n'


def pipeline(folder, name="StableDiffusion3Pipeline"):
    folder.mkdir()
    (folder / "model_index.json").write_text(json.dumps({"_class_name": name}))
    return folder


def test_the_default_is_the_published_sd3_recipe():
    recipe = load_recipe()
    assert (recipe.family, recipe.dtype, recipe.autocast, recipe.train.ranks) == ("sd3", "fp16", True, 2)
    assert (recipe.lora.rank, recipe.lora.init) == (32, "gaussian")
    assert (recipe.rollout.steps, recipe.rollout.sde_steps) == (10, (3,))
    assert (recipe.policy.latents, recipe.policy.cond, recipe.policy.timestep) == ("default", "none", "fp32")


@pytest.mark.parametrize("name", built_in_recipes())
def test_a_written_recipe_loads_as_itself(name, tmp_path):
    recipe = load_recipe(name, ["train.gather.b.*=fp32", "train.gather.a=fp16"])
    (tmp_path / "recipe.toml").write_text(recipe_text(recipe))
    again = load_recipe(tmp_path / "recipe.toml")
    assert again == recipe
    assert list(again.train.gather)[-2:] == ["b.*", "a"]


@pytest.mark.parametrize("text", [RECIPE, "\ufeff" + RECIPE, RECIPE.replace("\n", "\r\n\r\n"), RECIPE.rstrip()])
def test_a_file_lies_over_its_family_however_it_was_saved(text, tmp_path):
    (tmp_path / "r.toml").write_bytes(text.encode())
    same = load_recipe("sd3-bf16", ["seed=4", "policy.timestep=default", "train.gather.*.norm_q=fp32"])
    assert load_recipe(tmp_path / "r.toml", ["seed=4"]) == same


@pytest.mark.parametrize("value", ["fp32,fp16,bf16", "[fp32, fp16, bf16]", '["fp32", "fp16", "bf16"]'])
def test_lists_need_no_brackets_or_quotes(value):
    recipe = load_recipe(None, [f"engine.text_encoder_precisions={value}"])
    assert recipe.engine.text_encoder_precisions == ("fp32", "fp16", "bf16")


def test_a_value_is_read_by_its_keys_type():
    recipe = load_recipe(
        None, ["rollout.negative_prompt=1984", "rollout.sde_steps=5", "autocast=False", "rollout.guidance_scale=2"]
    )
    assert (recipe.rollout.negative_prompt, recipe.rollout.sde_steps) == ("1984", (5,))
    assert (recipe.autocast, recipe.rollout.guidance_scale) == (False, 2.0)


def test_text_encoders_follow_an_fp32_dit():
    assert load_recipe("sd3-fp16", ["dtype=fp32"]) == load_recipe("sd3-fp32")
    assert load_recipe("sd3-fp32").engine.text_encoder_precisions == ("fp32",) * 3
    assert load_recipe("sd3-fp32", ["dtype=bf16"]) == load_recipe("sd3-bf16")


def test_a_model_beside_the_file_gives_the_family(tmp_path):
    folder = pipeline(tmp_path / "my model", "FluxPipeline")
    (tmp_path / "r.toml").write_text('model = "my model"')
    recipe = load_recipe(tmp_path / "r.toml")
    assert (recipe.family, recipe.model, recipe.autocast) == ("flux", str(folder), False)
    with pytest.raises(InputError, match=r"is a flux model, not sd3\. Set family=flux"):
        load_recipe("sd3-fp16", [f"model={folder}"])


def test_a_pipeline_with_no_family_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"is a OtherPipeline, which no family runs.*dump -- COMMAND"):
        load_recipe(None, [f"model={pipeline(tmp_path / 'm', 'OtherPipeline')}"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("policy.timestpe=fp32", "unknown key 'policy.timestpe'. The nearest known key is 'policy.timestep'"),
        ("sync=merge", "nearest known key is 'lora.sync'"),
        ("policy=fp32", "policy is a table"),
        ("policy.cond=half", "policy.cond has a wrong value.*Choose one of"),
        ("train.gather.x=fp8", "train.gather has a wrong value.*Choose one of"),
        ("seed=-1", "seed has a wrong value"),
        ("rollout.noise_level=nan", "rollout.noise_level has a wrong value"),
        ("seed", "Write --set KEY=VALUE"),
        ("family=sd4", "no family named 'sd4'"),
        ("model=/no/such/folder", "neither a folder nor a hub id"),
        ("engine.text_encoder_precisions=fp16,fp16,fp32", "Use --set engine.text_encoder_precisions=fp32,fp32,fp32"),
        ("engine.text_encoder_precisions=fp32", "sd3 has 3 text encoders"),
        ("rollout.sde_steps=10", "distinct steps from 0 to 9"),
        ("train.ranks=3", "rollout.group_size=3"),
        ("rollout.reward=ocr", "Write module:function, or one of jpeg-size"),
        ("train.plugin=absent_module:go", "no module 'absent_module'"),
    ],
)
def test_a_mistake_is_named_with_its_fix(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("sd3-fp32", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[lroa]\nsync = 'merge'", "nearest known key is 'lora.sync'"),
        (b"format = 3\nnew_key = 1", "has format 3"),
        (b"\n", "sets no key"),
        (b"dtype = ", "not valid TOML"),
        (b"\xff\xfe", "not UTF-8 text"),
        (b"a = " + b"[" * 100_000, "nested too deeply"),
        (b"#" * 2**21, "limit of 256 KiB"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named(text, message, tmp_path):
    (tmp_path / "r.toml").write_bytes(text)
    with pytest.raises(InputError, match=rf"r\.toml.*{message}"):
        load_recipe(tmp_path / "r.toml")


def test_a_misspelt_name_gets_the_list_of_recipes():
    with pytest.raises(InputError, match=r"built-in ones are sd3-fp32.*qwen-image-bf16"):
        load_recipe("qwen-bf16")


VALUES = st.sampled_from(["", "0", "-1", "1e999", "true", "[]", "[[1]]", "{a=1}", "2020-01-01", "~x"]) | st.text(
    'a1,.["'
)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(KEYS)), VALUES)
def test_any_value_gives_a_recipe_that_can_be_written_or_a_refusal(key, value):
    with suppress(InputError):
        assert recipe_text(load_recipe(None, [f"{key}={value}"])).startswith("format = 2")


def test_the_process_that_runs_a_recipe_imports_no_torch():
    code = "import sys, paritycheck.paired.align as a, paritycheck.paired.recipe.load as r; r.load_recipe('ltx2-fp32');"
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("name", "precisions"), [("qwen-image-fp16", ("fp16",)), ("flux-fp16", ("fp16", "fp16")), ("sd3-fp16", ())]
)
def test_an_fp16_engine_without_autocast_gets_fp16_encoders(name, precisions):
    assert load_recipe(name).engine.text_encoder_precisions == precisions


def test_another_engine_brings_its_own_defaults(tmp_path):
    recipe = load_recipe("sd3-fp32", ["engine.name=vllm-omni"])
    assert (recipe.policy.timestep, recipe.autocast, recipe.engine.text_encoder_precisions) == ("default", False, ())
    assert load_recipe("wan-bf16", ["engine.name=vllm-omni"]).train.gather == {}
    (tmp_path / "r.toml").write_text(recipe_text(recipe))
    assert load_recipe(tmp_path / "r.toml") == recipe
    assert load_recipe("sd3-fp32").engine.name == "sglang"


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("engine.name=vllm", "Choose one of sglang, vllm-omni"),
        ("family=flux", "flux has no built-in run on vllm-omni"),
        ("engine.tp_size=2", "engine.tp_size is a setting of the run on sglang"),
        ("lora.sync=merge", "Use lora.sync=dynamic"),
    ],
)
def test_what_the_other_engine_cannot_run_is_refused(setting, words):
    with pytest.raises(InputError, match=words):
        load_recipe(None, ["engine.name=vllm-omni", setting])
