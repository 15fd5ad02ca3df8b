"""Feed a reader damaged input under a memory cap: `python -m tests.api.fuzz TARGET CASES [SEED]`.

Each case must end, within its time, in a result that every report renders or in an InputError. Each target also
holds the verdict against what the damage did: a real change never passes, and a mismatch never becomes a pass.
"""

import json
import math
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
import safetensors.numpy
import tomli_w

import paritycheck
from paritycheck import InputError
from paritycheck.api.record import record
from paritycheck.dump.contents import contents_of
from paritycheck.dump.fingerprints import digest, record_check
from paritycheck.dump.tensor_file import open_file
from paritycheck.hooks.frameworks.entries import FILES_VARIABLE, frameworks, users_entries
from paritycheck.paired.recipe.load import load_recipe, recipe_text
from paritycheck.report import html, junit, markdown, terminal
from paritycheck.report.json import render as render_json
from paritycheck.textfiles import parse_toml
from tests.standards.runs import write_run
from tests.support import ROOT, pair

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"
# What the undamaged fixture gives.
WHOLE = (4, 236, ("portable", "digests", "metrics"))
MEMORY_CAP = 2 << 30
CPU_SECONDS = 10
NUMBERS = [0, 1, -1, 2, 7, 2**31, 2**62, 2**64, 10**400, 0.5, -0.0, 5e-324, 1e308, -1e308, math.inf, math.nan]
TEXTS = [
    "",
    "*",
    "[",
    "x" * 5000,
    "\ud800",
    "\x00<\n",
    "../..",
    "float32",
    "bool",
    "complex64",
    "output",
    "step",
    "train",
]
ODD = [*NUMBERS, *TEXTS, None, True, False, [], {}, [[]], [0], [None, None], {"": {}}]
SCRAPS = [b"[" * 50_000, b'{"a":' * 20_000, b"9" * 5000, b"\xff\xfe", b"\n", b'"', b"NaN", b"a." * 2000, b"\\ud800"]


def damage_bytes(rng, data):
    at, span = rng.randrange(len(data) + 1), rng.choice([1, 1, 4, 64])
    middle = rng.choice([b"", rng.randbytes(span), data[at : at + span] * 2, rng.choice(SCRAPS)])
    return data[:at] + (b"" if rng.random() < 0.1 else middle + data[at + span :])


def damage_tree(rng, tree):
    """Change one node, most often to a value of its own kind, which gets past the type checks."""
    if isinstance(tree, dict | list) and tree and rng.random() < 0.95:
        keys = list(tree) if isinstance(tree, dict) else list(range(len(tree)))
        key, roll, changed = rng.choice(keys), rng.random(), tree.copy()
        if roll < 0.1:
            del changed[key]
        else:
            changed[key] = tree[rng.choice(keys)] if roll < 0.2 else damage_tree(rng, tree[key])
        return changed
    kind = {bool: [not tree], int: NUMBERS, float: NUMBERS, str: TEXTS}.get(type(tree), ODD)
    return rng.choice(kind if rng.random() < 0.8 else ODD)


def damage_json(rng, data):
    return damage_bytes(rng, data) if rng.random() < 0.2 else json.dumps(damage_tree(rng, json.loads(data))).encode()


def damage_toml(rng, text):
    try:
        return tomli_w.dumps(damage_tree(rng, parse_toml(text, "the seed"))).encode()
    except (TypeError, AttributeError, ValueError):
        return damage_bytes(rng, text.encode())


def edit_metadata(path, key, edit):
    """With the checksum made right again, so that the damage reaches the comparator."""
    data, file = path.read_bytes(), open_file(path)
    header = json.loads(data[8 : file.data_start])
    text = header["__metadata__"][key] = edit(file.metadata[key].encode()).decode(errors="replace")
    if key == "record":
        header["__metadata__"]["check"] = record_check(text, file.read("digests"), file.read("sketches"))
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data[file.data_start :])


def damage_dump(rng, folder):
    files = sorted(path for process in contents_of(folder).process_folders for path in process.iterdir())
    path = rng.choice([*files, *(path for path in files if path.suffix == ".json")])
    roll = rng.random()
    if roll < 0.05:
        path.unlink()
    elif roll < 0.25 or path.suffix not in (".json", ".safetensors") or path.name.startswith(("sample", "values")):
        path.write_bytes(damage_bytes(rng, path.read_bytes()))
    elif path.name.startswith("loss"):
        data = damage_json(rng, path.read_bytes())
        path.unlink()
        path.with_name(f"{path.stem.rpartition('-')[0]}-{digest(memoryview(data)):016x}.json").write_bytes(data)
    elif path.suffix == ".safetensors":
        edit_metadata(
            path, "weights" if path.name.startswith("weights") else "record", lambda old: damage_json(rng, old)
        )
    elif path.name.startswith("layout"):
        data, old_id = damage_json(rng, path.read_bytes()), path.stem.removeprefix("layout-")
        new_id = f"{digest(memoryview(data)):016x}"
        path.with_name(f"layout-{new_id}.json").write_bytes(data)
        records = sorted(path.parent.glob("0*.safetensors"))
        for chosen in rng.sample(records, len(records) // 2):
            edit_metadata(chosen, "record", lambda old: old.replace(old_id.encode(), new_id.encode()))
    else:
        path.write_bytes(damage_json(rng, path.read_bytes()))


def dump(rng, scratch):
    damage_dump(rng, folder := shutil.copytree(FIXTURE / "dump", scratch / "dump"))
    result = paritycheck.compare(folder, standard=FIXTURE / "standard.json")
    if result.verdict == "parity":
        assert (result.rows.paired, result.tensors.bit_exact, result.standard.parts) == WHOLE
    return result


def windows(rng, scratch):
    """A dump of format 2: windows, a sample of values, and the loss's files."""
    fixture = FIXTURE.with_name("format-2")
    damage_dump(rng, folder := shutil.copytree(fixture / "dump", scratch / "dump"))
    result = paritycheck.compare(folder, standard=fixture / "standard.json")
    assert result.verdict != "parity" or (result.rows.paired, result.tensors.bit_exact) == (8, 464)
    return result


def framework(rng, scratch):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / "stacks.md").read_text(), re.DOTALL)
    (path := scratch / "ours.toml").write_bytes(damage_toml(rng, text))
    os.environ[FILES_VARIABLE] = str(path)
    assert len(frameworks(users_entries())) == len(frameworks([])) + 1


def faulty_dump(rng, scratch):
    damage_dump(rng, write_run(scratch / "dump", fault=("blocks.1", 1), samples=4))
    result = paritycheck.compare(scratch / "dump")
    assert result.verdict != "parity"
    return result


def standard(rng, scratch):
    path = scratch / "standard.json"
    path.write_bytes(damage_json(rng, (FIXTURE / "standard.json").read_bytes()))
    paritycheck.compare(FIXTURE / "standard.json", path)
    result = paritycheck.compare(FIXTURE / "dump", standard=path)
    record(FIXTURE / "dump", standard=path)
    return result


def unmet_standard(rng, scratch):
    """The run leaves the standard in its digests and in its metric, and one piece of damage cannot undo both."""
    record(write_run(scratch / "first"), standard=(path := scratch / "standard.json"))
    path.write_bytes(damage_json(rng, path.read_bytes()))
    result = paritycheck.compare(write_run(scratch / "other", seed=1, loss=0.75), standard=path)
    assert result.verdict != "parity"
    return result


def metrics(rng, scratch):
    lines = (FIXTURE / "dump" / "metrics.jsonl").read_bytes().splitlines()
    index = rng.randrange(len(lines))
    lines[index] = damage_json(rng, lines[index])
    (path := scratch / "metrics.jsonl").write_bytes(b"\n".join(lines))
    record(metrics=path, standard=scratch / "new.json")
    assert paritycheck.compare(metrics=path, standard=scratch / "new.json").verdict == "parity"
    result = paritycheck.compare(metrics=path, standard=FIXTURE / "standard.json")
    if result.verdict == "parity":
        logged = {
            name: value for line in path.read_bytes().splitlines() if line for name, value in json.loads(line).items()
        }
        assert (logged["rollout/reward/raw_mean"], logged["train/loss"]) == (0.5, 0.25)
        assert math.isnan(logged["train/grad_norm"])
    return result


def recipe(rng, scratch):
    (path := scratch / "recipe.toml").write_bytes(damage_toml(rng, recipe_text(load_recipe("sd3-fp16"))))
    path.write_text(recipe_text(loaded := load_recipe(path)))
    assert recipe_text(load_recipe(path)) == recipe_text(loaded)


def config(rng, scratch):
    text = '[[waivers]]\nsite = "x"\nreason = "r"\ndtypes = ["fp16", "fp64"]\nmax_ulps = 1\nmax_rel = 0.1\n'
    (path := scratch / "config.toml").write_bytes(damage_toml(rng, text + "[tolerances.a]\nrtol = 0.1\n"))
    result = paritycheck.compare(*pair(scratch, {"x": np.ones(3, np.float16)}, {"x": np.zeros(3)}), config=path)
    # The difference is beyond both of the waiver's bounds, and one piece of damage lifts only one.
    assert result.verdict == "mismatch"
    return result


def plain(rng, scratch):
    values = np.arange(6.0).reshape(2, 3)
    whole, path = pair(scratch, {"x": values}, {"x": values})
    if rng.random() < 0.5:
        np.save(scratch / "x.npy", values)
        np.savez_compressed(scratch / "x.npz", x=values)
        path = scratch / rng.choice(["x.npy", "x.npz"])
    path.write_bytes(damage_bytes(rng, path.read_bytes()))
    result = paritycheck.compare(whole, path)
    if result.verdict == "parity":
        # A zip file may have other bytes before it, though np.load then takes it for a pickle.
        readers = {".safetensors": safetensors.numpy.load_file, ".npy": np.load, ".npz": np.lib.npyio.NpzFile}
        read = readers[path.suffix](path)
        assert (read if path.suffix == ".npy" else read["x"]).tobytes() == values.tobytes()
    return result


TARGETS = {
    target.__name__: target
    for target in (dump, windows, framework, faulty_dump, standard, unmet_standard, metrics, recipe, config, plain)
}


def give_up(number, frame):
    raise SystemExit(f"more than {CPU_SECONDS} s of CPU")


def main(target, cases, first_seed=0):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    signal.signal(signal.SIGPROF, give_up)
    outcomes = Counter()
    for seed in range(int(first_seed), int(first_seed) + int(cases)):
        rng = random.Random(seed)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                if (result := TARGETS[target](rng, Path(scratch))) is not None:
                    render_json(result)
                    for report in (terminal, markdown, junit, *[html] * (seed % 4 == 0)):
                        report.render(result)
                outcomes["result"] += 1
            except InputError:
                outcomes["refused"] += 1
            except (Exception, SystemExit):
                print(f"seed {seed}: {traceback.format_exc(-3)}", file=sys.stderr)
                outcomes["failed"] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
