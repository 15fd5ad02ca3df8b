"""Every TOML file that users write is refused before the parser can spend much time or memory on it."""

import random

import numpy as np
import pytest

from paritycheck.errors import InputError
from paritycheck.paired.recipe.load import load_recipe
from paritycheck.textfiles import parse_toml
from tests.support import cli, pair, write

COSTLY = {
    "larger than the limit": "".join(f"key{number}.a = 1\n" for number in range(30_000)),
    "dots in one key": "[" + "a." * 1400 + "a]\n" + "".join(f"key{number}.a = 1\n" for number in range(200)),
}


@pytest.mark.parametrize("cause", COSTLY)
@pytest.mark.parametrize("kind", ["recipe", "config", "frameworks", "families"])
def test_a_costly_file_is_refused(tmp_path, monkeypatch, kind, cause):
    path, tensors = write(tmp_path / "file.toml", COSTLY[cause]), {"x": np.ones(1, np.float32)}
    if kind in ("frameworks", "families"):
        monkeypatch.setenv(f"PARITYCHECK_{kind.upper()}", str(path))
    words = {"config": ["compare", *pair(tmp_path, tensors, tensors), "--config", path], "recipe": ["dump", path]}
    outcome = cli(*words.get(kind, ["dump", "no-such-recipe"]))
    assert (outcome.code, str(path) in outcome.err, cause in outcome.err) == (2, True, True)


def test_a_recipe_with_the_most_prompts_on_one_line_is_read(tmp_path):
    prompts = ", ".join(f'"A cube, no. {number}. {"It is red... " * 15}"' for number in range(1024))
    assert len(load_recipe(write(tmp_path / "r.toml", f"[rollout]\nprompts = [{prompts}]")).rollout.prompts) == 1024


def test_dots_count_in_keys_alone_whatever_text_comes_before():
    dots, rng = "." * 40, random.Random(0)
    values = [f'"{dots}\\"#"', f"'{dots}\\'", f'"""\n{dots}"\\""""""', f"'''{dots}\n'''''", f"1 # {dots} \"'''"]
    values.append(f"[{'1.5, ' * 40}]")
    for _ in range(200):
        text = "".join(f"k{number} = {rng.choice(values)}\n" for number in range(4))
        assert len(parse_toml(text, "file")) == 4
        with pytest.raises(InputError, match="40 dots in one key"):
            parse_toml(text + rng.choice(["a.", '"a=".', "'a,' . "]) * 40 + "a = 1", "file")
