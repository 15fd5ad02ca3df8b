"""Files as people type and paste them are read, or refused in words that name the cause."""

import pytest

from paritycheck.errors import InputError
from paritycheck.families.file import read_family
from paritycheck.textfiles import parse_toml


@pytest.mark.parametrize(
    ("line", "name"), [("seed\u00a0= 1", "NO-BREAK SPACE"), ("dtype = \u201cbf16\u201d", "LEFT DOUBLE QUOTATION MARK")]
)
def test_a_pasted_character_is_named_outside_a_string_and_kept_inside_one(line, name):
    with pytest.raises(InputError, match=f"line 2: it has a {name}"):
        parse_toml(f"# caf\u00e9\n{line}", "recipe.toml")
    assert parse_toml(f"reason = '{line}'", "waivers.toml") == {"reason": line}


def test_a_familys_name_is_a_word_in_any_script(tmp_path):
    path = tmp_path / "family.toml"
    path.write_text('name = "\u4e07\u76f8-2.2"\nclasses = ["Own"]', encoding="utf-8")
    assert read_family(str(path), {}).name == "\u4e07\u76f8-2.2"
    path.write_text('name = "my model"\nclasses = ["Own"]')
    with pytest.raises(InputError, match="its name, 'my model', may hold only letters"):
        read_family(str(path), {})
