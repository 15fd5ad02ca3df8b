"""Name an engine's modules as diffusers does, from the renames that its loader applied to the checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

from paritycheck.dump.sites import parent_of
from paritycheck.hooks.engines.protocol import Names

# Marks a module whose own name means something else in diffusers.
NATIVE = "sglang:"


def _common_start(texts: list[str]) -> str:
    columns = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in columns)


def _ancestors(path: str) -> list[str]:
    """From the nearest, without the root."""
    return [path[:dot] for dot in reversed(range(len(path))) if path[dot] == "."]


def _fused_sources(source: str, index: int, count: int, rules: Mapping[str, Any]) -> tuple[str, ...] | None:
    """All the checkpoint's names of a fused weight. The loader remembers one; its sibling rules give the rest."""
    merging = {pattern: rule for pattern, rule in rules.items() if isinstance(rule, tuple | list)}
    known = next((pattern for pattern, rule in merging.items() if rule[1] == index and re.match(pattern, source)), None)
    if known is None:
        return None
    template = merging[known][0]
    target = re.sub(known, template, source)
    found = {index: source}
    for pattern, (other_template, other_index, *_) in merging.items():
        if other_template != template or other_index in found:
            continue
        head = len(_common_start([known, pattern]))
        tail = len(_common_start([known[head:][::-1], pattern[head:][::-1]]))
        old, new = (text[head : len(text) - tail].replace("\\", "") for text in (known, pattern))
        for start in range(len(source)):
            candidate = source[:start] + new + source[start + len(old) :]
            if re.match(pattern, candidate) and re.sub(pattern, template, candidate) == target:
                found[other_index] = candidate
                break
    return tuple(found[part] for part in range(count)) if found.keys() == set(range(count)) else None


def _without_container(sources: dict[str, str]) -> dict[str, str]:
    """Single-file checkpoints put one prefix before every name."""
    prefix = parent_of(_common_start(list(sources.values())))
    if not prefix or any(target.startswith(prefix + ".") for target in sources):
        return sources
    return {target: source.removeprefix(prefix + ".") for target, source in sources.items()}


def diffusers_names(paths: Iterable[str], loaded: Mapping[str, Any], rules: Mapping[str, Any]) -> Names:
    """`paths` lists parents first. `loaded` is reverse_param_names_mapping and `rules` is param_names_mapping."""
    entries = {target: entry for target, entry in loaded.items() if isinstance(entry, tuple)}
    sources = _without_container({target: entry[0] for target, entry in entries.items() if entry[1] is None})
    fused = {}
    for target, (source, index, count) in entries.items():
        if index is not None and (parts := _fused_sources(source, index, count, rules)):
            fused[parent_of(target)] = tuple(map(parent_of, parts))

    # A module is renamed when all the weights below it agree on the new name.
    votes: dict[str, set[str | None]] = defaultdict(set)
    for target, source in sources.items():
        for owner in _ancestors(target):
            rest = target[len(owner) :]
            own = owner == parent_of(target)
            votes[owner].add(parent_of(source) if own else source[: -len(rest)] if source.endswith(rest) else None)
    agreed = {path: name for path, names in votes.items() if len(names) == 1 and (name := next(iter(names)))}

    modules = {"": ""}
    for path in filter(None, paths):
        parent, _, last = path.rpartition(".")
        modules[path] = agreed.get(path) or f"{modules.get(parent, parent)}.{last}".removeprefix(".")

    # Wan's engine has an `attn1` too, but the projections that diffusers keeps in it lie outside it.
    moved = [(path, name) for path, name in modules.items() if name != path]
    moved += [(path, part) for path, parts in fused.items() for part in parts]
    holders: dict[str, list[str]] = defaultdict(list)
    for path, name in modules.items():
        holders[name].append(path)
    for path, name in moved:
        for claimed in (name, *_ancestors(name)):
            for holder in holders.get(claimed, ()):
                collides = claimed == name and (holder not in agreed or path.startswith(holder + "."))
                outside = claimed != name and not (path + ".").startswith(holder + ".")
                if holder != path and (collides or outside):
                    modules[holder] = NATIVE + holder

    weights = {target: source.rpartition(".")[2] for target, source in sources.items()}
    return Names(modules, fused, weights)
