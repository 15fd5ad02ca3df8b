"""Which words of a command, a setting or a recipe are kept."""

import pytest

from paritycheck import private
from paritycheck.paired.recipe.load import load_recipe, stored_text
from tests.safety.test_secrets import SECRET, holding
from tests.support import cli


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        ("python -u train.py", "python -u train.py"),
        ("/bin/python3.11 -um pkg.train KEY", "/bin/python3.11 -u -m pkg.train <arguments>"),
        ("python -mpkg", "python -m pkg"),
        ("python -X KEY -WKEY train.py", "python train.py <arguments>"),
        ("python -cKEY", "python -c <arguments>"),
        ("python - KEY", "python <arguments>"),
        ("bash run.sh KEY", "bash run.sh <arguments>"),
        ("bash -c KEY", "bash <arguments>"),
        ("env A=KEY python train.py", "env <arguments>"),
        ("ray job submit --runtime-env-json KEY", "ray <arguments>"),
        ("./run", "./run"),
    ],
)
def test_a_command_is_cut_down_to_its_program(command, kept):
    assert private.program(command.split()) == private.program(kept.split()) == tuple(kept.split())


def test_choices_stay_and_other_texts_only_stay_distinct():
    choices = ["gelu-approximate", "rms_norm_across_heads", "bfloat16", "CrossAttnDownBlock2D", "[1, 'silu']", "-inf"]
    assert private.setting(choices) == choices
    texts = [SECRET, "s3cr3t", "1234567890", "a1b2c3d4e5", "/home/me", f"['{SECRET}", f"['{SECRET}']", "pässe"]
    withheld = private.setting(texts)
    assert all(map(private.is_withheld, withheld)) and len({*withheld}) == len(texts)
    assert private.setting(withheld) == withheld


def test_a_replay_gets_back_the_texts_that_the_models_code_holds():
    stored = private.setting({"kinds": ["my-own-activation", SECRET.upper()]})
    assert private.recalled(stored, holding) == {"kinds": ["my-own-activation", stored["kinds"][1]]}


def test_a_recipes_dump_keeps_no_argument_of_the_engine(tmp_path):
    given = [f"engine.args.anything={SECRET}", "engine.args.count=3"]
    (stored := tmp_path / "recipe.toml").write_text(stored_text(load_recipe("sd3-fp16", given)))
    outcome = cli("dump", stored)
    assert (holding(tmp_path), outcome.code, "--set engine.args.anything=" in outcome.err) == ([], 2, True)
    assert load_recipe(stored, given[:1]) == load_recipe("sd3-fp16", given)


@pytest.mark.extended
def test_an_engine_that_quotes_its_arguments_leaves_them_in_no_log(tmp_path):
    outcome = cli("dump", "--out", tmp_path / "dump", "--set", f"engine.args.attention_backend={SECRET}")
    assert (outcome.code, SECRET in outcome.text, holding(tmp_path)) == (2, False, [])
    assert private.stand_in(SECRET) in (tmp_path / "dump/logs/engine.log").read_text()
