"""Load a recipe: the family's defaults, then the file, then `--set`."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec
import tomli_w
from msgspec import inspect

from paritycheck.dump.engines import SGLANG
from paritycheck.errors import InputError
from paritycheck.families.registry import families, family_named
from paritycheck.paired.recipe.checks import check
from paritycheck.paired.recipe.model import family_of_model
from paritycheck.paired.recipe.schema import FORMAT_VERSION, Dtype, Recipe
from paritycheck.paired.recipe.upgrade import upgraded
from paritycheck.private import is_withheld, recipe_setting
from paritycheck.textfiles import parse_toml, read_toml, refuse_newer, unknown_key

DEFAULT_RECIPE = "sd3-fp16"
# An engine rounds each latent after it has scored it. In bf16 that alone would put the ratio outside the usual range.
_BF16_CLIP_RANGE = 1e-2

# Values by dotted key. A free table's entries are keys too, such as train.gather.<pattern>.
Settings = dict[str, Any]


def _leaves(struct: inspect.Type, prefix: str = "") -> Iterator[tuple[str, inspect.Type]]:
    assert isinstance(struct, inspect.StructType)
    for field in struct.fields:
        if isinstance(field.type, inspect.StructType):
            yield from _leaves(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


KEYS = dict(_leaves(inspect.type_info(Recipe)))
_SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}
_FREE_TABLES = tuple(key for key, kind in KEYS.items() if isinstance(kind, inspect.DictType))


def built_in_recipes() -> list[str]:
    return [f"{name}-{dtype}" for name, family in families().items() if family.replay for dtype in get_args(Dtype)]


def load_recipe(name_or_path: str | Path | None = None, overrides: Sequence[str] = ()) -> Recipe:
    source = str(name_or_path or DEFAULT_RECIPE)
    given = _updated(_read(source), _parse(overrides))
    source += " with --set" if overrides else ""
    if not isinstance(model := given.get("model", ""), str) or not isinstance(given.get("family", ""), str):
        raise InputError(f"{source}: `model` and `family` must be strings. Put them in quotes.")
    if model and "family" not in given:
        given["family"] = family_of_model(model).name
    family = family_named(given.get("family", Recipe().family))
    if family.replay is None:
        raise InputError(
            f"{source}: the family {family.name} has no built-in run. Give it a `base` or a Replay, "
            "or capture your own run with `paritycheck dump -- COMMAND`."
        )
    engine = str(given.get("engine.name") or family.recipe.get("engine", {}).get("name", SGLANG))
    # `check` refuses an engine that the family does not know.
    own = family.on(engine) or family
    defaults = {"autocast": own.autocast, "policy": own.policy, **own.recipe}
    settings = _updated(_flatten(defaults, f"The family {family.name}"), given)
    # Without autocast, sglang's DiT cannot take cond of another dtype, and its encoders are bf16 by default.
    dtype = settings.get("dtype", Recipe().dtype)
    follows = engine == SGLANG and (dtype == "fp32" or (dtype == "fp16" and not family.autocast))
    if follows and not settings.get("engine.text_encoder_precisions"):
        settings["engine.text_encoder_precisions"] = [dtype] * family.replay.text_encoders
    if dtype == "bf16":
        settings.setdefault("train.clip_range", _BF16_CLIP_RANGE)
    return _build(settings, source)


def changed(recipe: Recipe, overrides: Sequence[str]) -> Recipe:
    """A loaded recipe with further `--set` values."""
    return _build(_updated(settings_of(recipe), _parse(overrides)), "The changed recipe")


def settings_of(recipe: Recipe) -> Settings:
    return _flatten(msgspec.to_builtins(recipe), "The recipe")


def recipe_text(recipe: Recipe) -> str:
    return tomli_w.dumps(msgspec.to_builtins(recipe))


def stored_text(recipe: Recipe) -> str:
    """The recipe as a dump keeps it."""
    return tomli_w.dumps(_tree({key: recipe_setting(key, value) for key, value in settings_of(recipe).items()}))


def is_recipe(path: Path) -> bool:
    """Whether this file has a recipe's keys and no others, whatever their values."""
    try:
        return path.is_file() and _flatten(read_toml(path), str(path)) is not None
    except InputError:
        return False


def _read(source: str) -> Settings:
    if source in (names := built_in_recipes()):
        family, _, dtype = source.rpartition("-")
        return {"family": family, "dtype": dtype}
    path = Path(source)
    if not path.exists():
        raise InputError(f"{source} is neither a file nor a built-in recipe. The built-in ones are {', '.join(names)}.")
    table = read_toml(path)
    if not table:
        raise InputError(f"{source} sets no key. Fill it in, or name a built-in recipe such as {DEFAULT_RECIPE}.")
    refuse_newer(table, path, FORMAT_VERSION)
    return _anchor_model(_flatten(upgraded(table), source), path.parent)


def _anchor_model(settings: Settings, folder: Path) -> Settings:
    model = settings.get("model")
    if model and isinstance(model, str) and os.path.isdir(path := folder / os.path.expanduser(model)):
        return {**settings, "model": str(path.resolve())}
    return settings


def _updated(base: Settings, over: Settings) -> Settings:
    # Later gather rules win, so a rule that is given again moves to the end.
    return {key: value for key, value in base.items() if key not in over} | over


def _free_table(key: str) -> str | None:
    return next((table for table in _FREE_TABLES if key.startswith(f"{table}.")), None)


def _flatten(table: Mapping[str, Any], source: str, prefix: str = "") -> Settings:
    settings: Settings = {}
    for name, value in table.items():
        key = prefix + name
        if key in _SECTIONS or key in _FREE_TABLES:
            if not isinstance(value, Mapping):
                raise InputError(f"{source}: {key} is a table. Set one of its keys, as in {key}.KEY=VALUE.")
            settings |= _flatten(value, source, f"{key}.")
        elif key in KEYS or _free_table(key):
            settings[key] = value
        else:
            inner = f".{next(iter(value))}" if isinstance(value, Mapping) and value else ""
            raise unknown_key(source, key + inner, KEYS)
    return settings


def _parse(overrides: Sequence[str]) -> Settings:
    settings: Settings = {}
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals:
            raise InputError(f"--set {override}: there is no value. Write --set KEY=VALUE.")
        settings = _updated(settings, _flatten({key: _value(text, KEYS.get(key))}, "--set"))
    return _anchor_model(settings, Path.cwd())


def _value(text: str, kind: inspect.Type | None) -> Any:
    """What the text means for a key of this type. Strings need no quotes, and lists no brackets."""
    try:
        value = parse_toml(f"value = {text}", "--set")["value"]
    except InputError:
        value = text
    if isinstance(kind, inspect.VarTupleType) and not isinstance(value, list):
        items = text.removeprefix("[").removesuffix("]").split(",") if value is text else [text]
        return [_value(item.strip(), kind.item_type) for item in items if item.strip()]
    if isinstance(kind, inspect.BoolType):
        return {"true": True, "false": False}.get(text.lower(), value)
    return text if isinstance(kind, inspect.StrType) and not isinstance(value, str) else value


def _tree(settings: Settings) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        table = _free_table(key)
        *parents, leaf = [*table.split("."), key[len(table) + 1 :]] if table else key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return tree


def _build(settings: Settings, source: str) -> Recipe:
    if withheld := [key for key, value in settings.items() if is_withheld(value)]:
        again = " ".join(f"--set {key}=VALUE" for key in withheld)
        raise InputError(f"{source}: a dump keeps no text that could be a secret. Give it again: {again}")
    try:
        recipe = msgspec.convert(_tree(settings), Recipe)
    except msgspec.ValidationError as error:
        raise InputError(f"{source}: {_explain(error)}") from error
    try:
        check(recipe)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    return recipe


def _explain(error: msgspec.ValidationError) -> str:
    cause, _, place = str(error).rpartition(" - at ")
    key = re.sub(r"\[.*|[`$]", "", place).lstrip(".")
    kind = KEYS.get(key)
    kind = getattr(kind, "item_type", None) or getattr(kind, "value_type", None) or kind
    if isinstance(kind, inspect.LiteralType):
        return f"{key} has a wrong value ({cause}). Choose one of {', '.join(map(str, kind.values))}."
    return f"{key} has a wrong value ({cause}). Correct it."
