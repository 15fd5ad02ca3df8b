"""The engines' switches that make them skip blocks."""

from dataclasses import dataclass, field

from paritycheck.dump.schema import Layout


@dataclass(frozen=True)
class Switch:
    fix: str
    # The recipe keys that throw it.
    settings: dict[str, str] = field(default_factory=dict)


def caches_on(layout: Layout) -> list[Switch]:
    flags, found = layout.flags, []
    if flags.get("cache_dit"):
        fix = "Turn cache-dit off in sglang: enable_cache_dit=False in the request, or SGLANG_CACHE_DIT_ENABLED=0."
        found.append(Switch(fix, {"rollout.args.enable_cache_dit": "false"}))
    if flags.get("teacache"):
        fix = "Turn TeaCache off in sglang: enable_teacache=False in the request."
        found.append(Switch(fix, {"rollout.args.enable_teacache": "false"}))
    if (backend := flags.get("cache_backend", "none")) != "none":
        fix = f'Turn {backend} off in vLLM-Omni: cache_backend="none".'
        found.append(Switch(fix, {"engine.args.cache_backend": "none"}))
    return found
