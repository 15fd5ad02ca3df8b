"""Cut a finished dump's sampled values down to a few rows that both sides kept."""

from collections import defaultdict
from pathlib import Path

from paritycheck.dump.fingerprints import row_keys
from paritycheck.dump.reader import Dump, Event

_LATENTS_A_VERSION, _VERSIONS = 4, 2


def prune_sample(dump: Dump) -> None:
    """While it runs, a sampler keeps rows at every timestep. Only a dump with both sides shows which were trained."""
    files: dict[int, list[Path]] = defaultdict(list)
    for folder in dump.folders:
        for path in folder.path.glob("sample-????????????????-*.safetensors"):
            files[int(path.name.split("-")[1], 16)].append(path)
    calls = [event for folder in dump.folders for event in folder.events if event.record.kind == "call"]
    rows = [(call, row, key) for call in calls for row, key in enumerate(row_keys(call.sketches)) if key in files]
    rows = [(call, row, key) for call, row, key in rows if _has_every_value(call, row)]
    samplers = {folder for folder in dump.folders if any(event.record.drew for event in folder.events)}
    sampled: dict[int, int] = {}
    for call, _, key in rows:
        if call.record.side == "rollout" or (call.folder in samplers and not call.record.grad):
            sampled.setdefault(key, call.record.time)
    updates = [event.record.time for folder in dump.folders for event in folder.events if event.record.kind == "update"]
    by_version: dict[int, dict[int, float]] = defaultdict(dict)
    for call, row, key in rows:
        # A row that was trained after an update will not be judged.
        if call.record.grad and key in sampled and not any(sampled[key] < at < call.record.time for at in updates):
            by_version[call.record.optimizer_steps][key] = _timestep(call, row)
    kept = {key for version in sorted(by_version)[:_VERSIONS] for key in _spread(by_version[version])}
    for key in files.keys() - kept if kept else ():
        for path in files[key]:
            path.unlink()


def _has_every_value(call: Event, row: int) -> bool:
    return all(call.tensor(row, slot).kept for slot in range(len(call.layout.slots)))


def _timestep(call: Event, row: int) -> float:
    slots = (index for index, slot in enumerate(call.layout.slots) if call.table.view.is_timestep(slot.site))
    values = next((call.tensor(row, index).load() for index in slots), None)
    return float(values.astype(float).max()) if values is not None and values.size else 0.0


def _spread(timesteps: dict[int, float]) -> set[int]:
    """Keys at even distances, from the earliest step to the latest."""
    keys = sorted(timesteps, key=lambda key: (timesteps[key], key))
    return {keys[round(place * (len(keys) - 1) / (_LATENTS_A_VERSION - 1))] for place in range(_LATENTS_A_VERSION)}
