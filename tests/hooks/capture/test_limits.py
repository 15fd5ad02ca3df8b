"""Budgets, filters, a full disk, a fault in the recorder, flipped bits and kills."""

import json
import random
import sys

import pytest
import torch

from paritycheck import attach, compare
from paritycheck.dump.budget import Budget
from paritycheck.dump.fingerprints import key_fraction, row_keys
from paritycheck.dump.reader import open_dump
from paritycheck.hooks.boot.settings import Settings
from paritycheck.hooks.capture.current import current
from paritycheck.hooks.install import start
from paritycheck.hooks.tensors import kept, sheet
from tests.hooks.support import Toy, cli, events, holds, script, sites, toy_inputs, weights


def test_rows_are_chosen_by_content_so_both_sides_keep_the_same(out):
    model, (latent, timestep) = Toy(), toy_inputs(batch=32)
    attach(model, out, rows=0.25)
    model(latent, timestep)
    order = torch.randperm(32)
    for rows in order.chunk(8):
        model(latent[rows].bfloat16().float(), timestep[rows])
    whole, *parts = events(out)
    chosen = [
        int(order[4 * index + part.position(row)])
        for index, part in enumerate(parts)
        for row in range(len(part.digests))
    ]
    assert sorted(chosen) == list(whole.record.rows) and 2 < len(chosen) < 16
    assert whole.folder.process.row_fraction == 0.25


def test_a_site_filter_keeps_the_boundary_and_the_weights(out):
    model = Toy()
    attach(model, out, sites=["*.norm"])
    model(*toy_inputs())
    (call,) = events(out)
    assert sites(call, "output") == ["blocks.0.norm", "blocks.1.norm", "output"]
    assert len(sites(call, "input")) == 2 and ("embed", "weight") in weights(call)


def test_a_budget_thins_values_by_key_before_it_ends_the_capture(out):
    model, limit = Toy(), 2_000_000
    attach(model, out, budget=f"{limit} B")
    for seed in range(150):
        model(*toy_inputs(batch=8, seed=seed))
    calls = events(out)
    assert calls[0].folder.capped and len(calls) < 150
    assert limit <= sum(file.stat().st_size for file in calls[0].folder.path.iterdir()) < 1.02 * limit
    shares = []
    for call in calls:
        keys = [key_fraction(key) for key in row_keys(call.sketches)]
        chosen = [
            call.site(row, "input.hidden_states").load() is not None for row in sorted(range(8), key=keys.__getitem__)
        ]
        assert chosen == sorted(chosen, reverse=True)
        shares.append(sum(chosen))
    assert shares[0] == 8 and shares[-1] == 0 and any(0 < share < 8 for share in shares)


def test_processes_share_a_budget(tmp_path):
    first, second = Budget(tmp_path, "host", 100_000), Budget(tmp_path, "host", 100_000)
    first.spend(30_000)
    assert not first.spent
    second.spend(30_000)
    assert second.spent


def test_engines_on_several_hosts_leave_the_trainer_its_half(tmp_path):
    limit, charge = 4_000_000, 8192
    engines = [Budget(tmp_path, f"host{number}", limit) for number in range(4)]
    trainer, written = Budget(tmp_path, "host9", limit), {"rollout": 0, "train": 0}
    trainer.trains()
    for side, budgets in (("rollout", engines), ("train", [trainer])):
        while running := [budget for budget in budgets if not budget.spent]:
            for budget in running:
                budget.spend(charge)
                written[side] += charge
    assert all(0.48 * limit < size < 0.52 * limit for size in written.values())


def test_a_dump_with_one_side_or_one_process_has_the_whole_budget(tmp_path):
    for name in ("engine", "both"):
        (tmp_path / name).mkdir()
    engine, both = Budget(tmp_path / "engine", "host", 100_000, "rollout"), Budget(tmp_path / "both", "host", 100_000)
    both.spend(40_000)
    both.trains()
    both.spend(50_000)
    engine.spend(90_000)
    assert not (engine.spent or both.spent)


def _both_sides(out):
    engine, trainer = Toy(), Toy()
    trainer.load_state_dict(engine.state_dict())
    attach(engine, out, side="rollout")
    attach(trainer, side="train")
    with torch.no_grad():
        expected = engine(*toy_inputs())
    trainer(*toy_inputs())
    assert compare(out).verdict == "parity"
    return trainer, expected


@pytest.mark.parametrize("fault", ["full disk", "recorder"])
def test_a_fault_spares_the_run_and_never_passes(out, monkeypatch, capfd, fault):
    trainer, expected = _both_sides(out)
    if fault == "recorder":
        monkeypatch.setattr(sheet.Sheet, "add", lambda *args, **kwargs: 1 / 0)
    else:
        writer = current().writer
        (writer.path / f"{writer.seq:08d}.safetensors.partial").symlink_to("/dev/full")
    assert all(torch.equal(trainer(*toy_inputs()), expected) for _ in range(3))
    assert capfd.readouterr().err.count("capture has stopped") == 1
    assert ("ZeroDivisionError" if fault == "recorder" else "No space left") in open_dump(out).gaps[0]
    assert compare(out).verdict == "inconclusive"


def test_kept_values_leave_memory_as_the_call_goes(out, monkeypatch):
    monkeypatch.setattr(kept, "BATCH_BYTES", 4000)
    model, inputs = Toy(), toy_inputs()
    attach(model, out, values="all")
    model(*inputs)
    (call,) = events(out)
    files = [*call.folder.path.glob("*.safetensors")]
    assert len(files) > 5 and call.path.stat().st_size < 12_000
    assert all(call.site(row, site).load() is not None for site in sites(call) for row in range(2))
    assert all(call.folder.stored(weight).load() is not None for weight in weights(call).values())
    assert holds(call, "embed", model.embed(inputs[0]))
    written = [*files, *call.folder.path.glob("layout-*")]
    assert current().writer.bytes_written >= sum(file.stat().st_size for file in written)


def test_a_full_disk_under_values_written_ahead_leaves_no_record_of_them(out, monkeypatch):
    monkeypatch.setattr(kept, "BATCH_BYTES", 4000)
    model, inputs = Toy(), toy_inputs()
    expected = model(*inputs)
    attach(model, out, values="all")
    (current().writer.path / "values-00000002.safetensors.partial").symlink_to("/dev/full")
    assert torch.equal(model(*inputs), expected)
    dump = open_dump(out)
    assert "No space left" in dump.gaps[0] and not dump.folders[0].events


def test_a_thousand_flipped_bits_never_pass(out):
    engine, trainer, inputs, chance = Toy(), Toy(), toy_inputs(), random.Random(0)
    trainer.load_state_dict(engine.state_dict())
    attach(engine, out / "rollout", side="rollout")
    with torch.no_grad():
        engine(*inputs)
    modules = {name: module for name, module in trainer.named_modules() if name != "blocks"}

    def flip(module, args, output):
        flipped = output.detach().clone()
        flipped.view(-1).view(torch.uint8)[chance.randrange(flipped.nbytes)] ^= 1 << chance.randrange(8)
        return flipped.requires_grad_()

    for trial in range(1001):
        # As `attach` does, without its search of the whole heap for optimizers.
        start(Settings(str(out / str(trial))), discover=False).watch(trainer).side = "train"
        # The first trial is the control.
        name = chance.choice(list(modules))
        with modules[name].register_forward_hook(flip if trial else lambda *args: None):
            trainer(*inputs)
        result = compare(out / "rollout", out / str(trial))
        assert result.verdict == ("mismatch" if trial else "parity")
        if trial:
            assert next(site.site for site in result.sites if site.bit_exact < site.compared) == (name or "output")


def test_fifty_kills_leave_dumps_that_open_with_every_finished_call(tmp_path):
    path = script(
        tmp_path,
        """
        import json, os, random, signal, time, torch
        from paritycheck.hooks.tensors import kept
        from tests.hooks.support import Toy, toy_inputs

        kept.BATCH_BYTES = 200_000
        model, chance, finished = Toy(), random.Random(0), {}
        model(*toy_inputs())
        for trial in range(50):
            read, write = os.pipe()
            if (pid := os.fork()) == 0:
                os.write(write, b"0")
                for seed in range(10**6):
                    model(*toy_inputs(batch=4, seed=seed, tokens=256))
                    os.write(write, b"1")
            os.close(write)
            os.read(read, 1)
            time.sleep(chance.uniform(0, 0.06))
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            with os.fdopen(read, "rb") as pipe:
                finished[pid] = len(pipe.read())
        print(json.dumps(finished))
        """,
    )
    done = cli("dump", "--out", tmp_path / "dump", "--model=Toy", "--values=all", "--", sys.executable, path)
    assert done.returncode == 0, done.stderr
    finished = {int(pid): count for pid, count in json.loads(done.stdout).items()}
    dump = open_dump(tmp_path / "dump")
    found = {folder.process.pid: folder.events for folder in dump.folders}
    assert not dump.gaps and len(finished) == 50 and sum(finished.values()) > 0
    for pid, count in finished.items():
        assert count <= len(found.get(pid, [])) <= count + 1
        for call in found.get(pid, [])[-1:]:
            assert all(call.site(3, site).load() is not None for site in sites(call))
