"""Find a recipe's model: a diffusers folder, a hub id, or a small random pipeline."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from paritycheck.errors import InputError
from paritycheck.families.family import Family, Replay
from paritycheck.families.registry import families, family_named
from paritycheck.paired.recipe.schema import Recipe

INDEX_FILE = "model_index.json"
_DITS = ("transformer", "transformer_2")
# For a pipeline's name in diffusers, vLLM-Omni's class.
OMNI_PIPELINES = {
    "StableDiffusion3Pipeline": "vllm_omni.diffusion.models.sd3.pipeline_sd3:StableDiffusion3Pipeline",
    "QwenImagePipeline": "vllm_omni.diffusion.models.qwen_image.pipeline_qwen_image:QwenImagePipeline",
    "WanPipeline": "vllm_omni.diffusion.models.wan2_2.pipeline_wan2_2:Wan22Pipeline",
}


def replay_of(recipe: Recipe) -> Replay:
    replay = family_named(recipe.family).replay
    assert replay is not None
    return replay


def read_index(folder: Path) -> dict[str, Any]:
    path = folder / INDEX_FILE
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InputError(f"{path} cannot be read: {error}. Give the folder of a whole diffusers pipeline.") from error


def _parts(index: dict[str, Any]) -> list[str]:
    return [name for name, entry in index.items() if isinstance(entry, list) and entry and entry[0]]


def dit_names(folder: Path) -> list[str]:
    return [name for name in _parts(read_index(folder)) if name in _DITS]


def family_of_model(model: str, prefer: Family | None = None) -> Family:
    pipeline = read_index(_folder(model, (INDEX_FILE,))).get("_class_name")
    for family in (prefer, *families().values()):
        if family and family.replay and pipeline in family.replay.pipelines:
            return family
    raise InputError(
        f"{model} is a {pipeline}, which no family runs. Add a family, or capture your own run with "
        "`paritycheck dump -- COMMAND`."
    )


def model_folder(model: str) -> Path:
    """The pipeline on disk. Of a hub repository only its parts are fetched, since many hold further copies."""
    parts = _parts(read_index(_folder(model, (INDEX_FILE,))))
    folder = _folder(model, (INDEX_FILE, *(f"{part}/*" for part in parts)))
    if missing := [part for part in parts if not (folder / part).is_dir()]:
        raise InputError(f"{folder} lacks {', '.join(missing)}, which its {INDEX_FILE} lists. Fetch the whole model.")
    return folder


@cache
def _download(model: str, patterns: tuple[str, ...]) -> Path:
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(model, allow_patterns=list(patterns)))
    except Exception as error:
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise InputError(
            f"model {model} is not a folder, and the hub did not supply it ({cause}). Check the name, or log in."
        ) from error


def _folder(model: str, patterns: tuple[str, ...]) -> Path:
    if Path(model).is_absolute() and Path(model).is_dir():
        return Path(model)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise InputError(f"model {model} is neither a folder nor a hub id such as owner/name. Check the path.")
    return _download(model, patterns)
