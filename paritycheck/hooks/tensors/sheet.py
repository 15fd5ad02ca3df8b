"""The tensors of one call or step: a slot and a digest for each row, and the values that are kept."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from xxhash import xxh3_64_intdigest

from paritycheck.dump.fingerprints import SKETCH_SIZE, digest, join_chunks, key_fraction, row_keys, sketch_positions
from paritycheck.dump.schema import Layout, Module, Scalar, Slot
from paritycheck.dump.tokens import Grid, grid_of, is_sketched, pack
from paritycheck.dump.writer import Shelf
from paritycheck.hooks.capture.current import note
from paritycheck.hooks.capture.sink import Sink
from paritycheck.hooks.tensors import device
from paritycheck.hooks.tensors.forms import Form, form_of
from paritycheck.hooks.tensors.kept import Kept
from paritycheck.hooks.tensors.memory import dense, has_memory, memory, on_host, storage_from, unobserved
from paritycheck.hooks.tensors.nested import plain
from paritycheck.hooks.tensors.tokens import Cutter, cut, cutter
from paritycheck.model.view import ModelView

# Values up to this size, such as timesteps and sigmas, are kept whatever the budget.
TINY = 1024
# On a device, values are copied before it is known which are duplicates: up to this many times the budget's room.
_STAGED = 4


@functools.lru_cache(maxsize=64)
def _positions(size: int, place: torch.device) -> Tensor:
    return torch.from_numpy(sketch_positions(size)).to(place)


def sketches_of(latent: Tensor | None, batch: int) -> Tensor:
    with unobserved():
        if latent is None or latent.numel() == 0:
            return torch.zeros(batch, SKETCH_SIZE, dtype=torch.float32, device="cpu")
        rows = latent.detach().reshape(batch, -1)
        return rows.index_select(1, _positions(rows.shape[1], rows.device)).float()


class Sheet:
    def __init__(
        self,
        sink: Sink,
        batch: int,
        latent: Tensor | None,
        row_fraction: float,
        sketches: Tensor | None = None,
        may_sample: bool = False,
    ) -> None:
        """`sketches` spares a second look at a latent whose sketches are on the host already."""
        self.sink = sink
        self.batch = batch
        self.queues = device.Queues()
        # What is left to do once the device's results are in, for the boundary and then for the rest.
        self._pending: tuple[list[Callable[[], None]], ...] = ([], [])
        sketches = sketches_of(latent, batch) if sketches is None else sketches
        value_fraction = sink.budget.value_fraction
        self.keys = [0] * batch
        # Choosing rows needs their keys now, which on a GPU means waiting for it.
        replayed = sink.windows.rounds.replayed if sink.windows else ()
        chooses = min(row_fraction, value_fraction) < 1 or replayed or may_sample
        if not chooses and device.hashes_on_device(sketches):
            self._sketch_bytes = self.queues.of(sketches).small(sketches)
        else:
            array = on_host(sketches).numpy()
            self._sketch_bytes = lambda: array.view(np.uint8)
            if latent is not None:
                self.keys = row_keys(array)
        self.rows = [
            row for row, key in enumerate(self.keys) if key_fraction(key) < row_fraction and key not in replayed
        ]
        self._valued = {row for row in self.rows if key_fraction(self.keys[row]) < value_fraction}
        self._sampled: dict[int, Kept] = {}
        # Tokens that were cut on the host: by the row and its digest, whether the tensor is split, and the pieces.
        self._cuts: dict[tuple[int, int], tuple[bool, Cutter, tuple[np.ndarray, np.ndarray]]] = {}
        self._cutters: dict[tuple[Form, bool], Cutter] = {}
        self._latent = () if latent is None else (1, *latent.shape[1:])
        # For each slot that has a sketch, its bytes for every row of the batch.
        self._site_sketches: list[np.ndarray] = []
        self._sketching = sink.budget.keeps_sketches
        self._lone_row = batch == len(self.rows) == 1
        self._thinned = False
        self._room = sink.budget.room_for_values
        self._room_to_stage = _STAGED * self._room
        # Each slot's fields, or (site, module, source), as plain tuples: a Slot is made only when the layout is new.
        self._slots: list[tuple[Any, ...]] = []
        # A list is of a row's chunks. They are joined at the end, when the code that does it stays in the cache.
        self._digests: list[int | list[int]] = []
        self._kept = Kept(sink)
        # By its id: a tensor, its version, its first slot and its form.
        self._seen: dict[int, tuple[weakref.ref[Tensor], int, int, Form]] = {}

    def sample(self, shelves: dict[int, Shelf]) -> None:
        """These rows keep some whole tokens of every slot."""
        kept = {shelf: Kept(self.sink, shelf) for shelf in shelves.values()}
        self._sampled = {row: kept[shelf] for row, shelf in shelves.items()}
        self._valued.update(shelves)

    def add(
        self,
        site: str,
        role: str,
        module: str,
        given: Tensor,
        keep: bool,
        from_dtypes: tuple[str, ...] = (),
        whole: bool = False,
    ) -> None:
        """Record a tensor now, since a later operator may overwrite it. `whole` says that it has no rows."""
        tensor = given if type(given) is Tensor else plain(given)
        form = None if tensor is None else form_of(tensor, 0 if whole else self.batch, self.sink.forms)
        storage = storage_from(tensor) if tensor is not None and form and (form.in_place or form.strided) else None
        if (
            tensor is None
            or form is None
            or not (has_memory(tensor) if storage is None else len(storage) >= form.extent)
        ):
            note(f"{site} was left out: a {type(given).__name__} with no dense elements in this process")
            return
        slots = self._slots
        # An inference tensor has no version, so nothing proves that it is unchanged.
        if not tensor.is_inference():
            self._seen[id(tensor)] = (weakref.ref(tensor), tensor._version, len(slots), form)
        for split in form.splits:
            slots.append((site, role, module, form, split, from_dtypes))
        sketched = form.sketched if self._sketching and is_sketched(site, role, module) else ()
        cuts = self._sampled and module and role != "op" and form.sketched
        if form.hashed_on_device:
            packed = dense(tensor)
            for split in form.splits:
                self._read_later(packed, split, keep, bool(module), bool(cuts))
            for places in sketched:
                self._sketch_later(packed, places)
            return
        if storage is None:
            packed = on_host(dense(tensor))
            data = memory(packed)
        else:
            data = form.strided.gather(storage) if form.strided else storage[: form.size]
        if self._lone_row and not (keep or cuts):
            # As `_read` would, in half the lines that run cold.
            self._digests.append([*map(xxh3_64_intdigest, form.cut(data))] if form.cut else xxh3_64_intdigest(data))
        else:
            for split in form.splits:
                self._read(data, split, keep, form if cuts else None)
        for places in sketched:
            self._site_sketches.append(np.frombuffer(data, np.uint8).take(places))

    def add_rows(self, site: str, role: str, given: list[Tensor]) -> tuple[tuple[int, ...], ...] | None:
        """Record a tensor for each row as if they were stacked. Where their shapes differ, these are returned."""
        with unobserved():
            rows = [found.detach() for item in given if (found := plain(item)) is not None]
            if len(rows) < len(given) or len({(row.dtype, row.dim()) for row in rows}) > 1:
                note(f"{site} was left out: its items are of several kinds")
                return None
            shapes = tuple((1, *row.shape) for row in rows)
            if len(set(shapes)) == 1:
                self.add(site, role, "", torch.stack(rows), keep=True)
                return None
            # The slot has 0 for each axis along which the rows differ.
            shared = [sizes[0] * (len(set(sizes)) == 1) for sizes in zip(*shapes, strict=True)]
            form = form_of(rows[0].new_empty(self.batch, *shared[1:]), self.batch, self.sink.forms)
        self._slots.append((site, role, "", form, True, ()))
        for row in self.rows:
            packed = on_host(dense(rows[row]))
            self._digests.append(key := digest(data := memory(packed)))
            if self._kept.lacks(key) and self._admit(len(data), row, True):
                self._kept.add(key, np.array(data, np.uint8))
        return shapes

    def add_argument(self, site: str, module: str, tensor: Tensor, keep: bool) -> None:
        """Refer to an earlier slot where this is its tensor, unchanged."""
        seen = self._seen.get(id(tensor))
        if seen is None or seen[0]() is not tensor or seen[1] != tensor._version:
            self.add(site, "argument", module, tensor, keep)
            return
        self._slots.append((site, module, seen[2]))
        if len(seen[3].splits) > 1:
            self._slots.append((site, module, seen[2] + 1))

    def _shelves(self, row: int, split: bool) -> list[Kept]:
        """Where a row's tokens at a slot go. A tensor that all rows share is asked about once."""
        return [kept for sampled, kept in self._sampled.items() if sampled == row or not split]

    def _grid(self, shape: tuple[int, ...], split: bool) -> Grid:
        return grid_of((shape[0] // self.batch, *shape[1:]) if split else shape, self._latent)

    def _read(self, data: memoryview, split: bool, keep: bool, to_cut: Form | None) -> None:
        size = len(data) // self.batch
        for row in self.rows if split else self.rows[:1]:
            part = data[row * size : (row + 1) * size] if split else data
            self._digests.append(key := digest(part))
            if keep and self._kept.lacks(key) and self._admit(len(part), row, split):
                self._kept.add(key, np.array(part, np.uint8))
            place = row if split else -1, key
            if to_cut and (row in self._sampled or not split) and place not in self._cuts:
                if (one := self._cutters.get((to_cut, split))) is None:
                    one = self._cutters[to_cut, split] = cutter(to_cut.dtype, self._grid(to_cut.shape, split))
                self._cuts[place] = split, one, one.take(part)
        if not split and self.rows:
            self._digests += self._digests[-1:] * (len(self.rows) - 1)

    def _shelve(self, shelves: list[Kept], key: int, packed: np.ndarray, row: int, split: bool) -> None:
        for shelf in shelves:
            if shelf.lacks(key) and self._admit(len(packed), row, split):
                shelf.add(key, packed)

    def _read_later(self, tensor: Tensor, split: bool, keep: bool, inner: bool, cuts: bool) -> None:
        queue, count = self.queues.of(tensor), self.batch if split else 1
        size, first = tensor.nbytes // count, len(self._digests)
        parts = self.rows if split else [0] * len(self.rows)
        digests = queue.digests(tensor, count)
        values = {
            part: queue.values(tensor, part * size, size)
            for part in dict.fromkeys(parts)
            if keep and self._stage(size, part, split, inner)
        }
        grid = self._grid(tuple(tensor.shape) or (1,), split) if cuts else None
        tokens = {
            part: [queue.values(one, 0, one.nbytes) for one in cut(tensor, part, grid)]
            for part in dict.fromkeys(parts)
            if grid and self._shelves(part, split)
        }
        self._digests += [0] * len(parts)

        def fill() -> None:
            found = digests()
            self._digests[first : first + len(parts)] = [found[part] for part in parts]
            for part, value in values.items():
                if self._kept.lacks(found[part]) and self._admit(size, part, split):
                    self._kept.add(found[part], value())
            for part, (kept, norms) in tokens.items() if grid else ():
                assert grid is not None
                packed = pack(grid, kept().data, norms().data)
                self._shelve(self._shelves(part, split), found[part], packed, part, split)

        self._pending[inner].append(fill)

    def _sketch_later(self, tensor: Tensor, places: np.ndarray) -> None:
        data, index = self.queues.of(tensor).picked(tensor, places), len(self._site_sketches)
        self._site_sketches.append(places)
        self._pending[1].append(lambda: self._site_sketches.__setitem__(index, data().reshape(places.shape)))

    def _fits(self, size: int, row: int, split: bool, room: int) -> bool:
        fits = size <= TINY or (size <= room and (row in self._valued if split else bool(self._valued)))
        self._thinned |= not fits
        return fits

    def _stage(self, size: int, row: int, split: bool, inner: bool) -> bool:
        fits = self._fits(size, row, split, min(self._room, self._room_to_stage) if inner else self._room)
        self._room_to_stage -= size * fits
        return fits

    def _admit(self, size: int, row: int, split: bool) -> bool:
        fits = self._fits(size, row, split, self._room)
        self._room -= size * fits
        return fits

    def collect(self) -> None:
        """Wait for the device, once, and take in its results."""
        if self._pending:
            self.queues.collect()
            pending, self._pending = self._pending, ()
            for fill in (*pending[0], *pending[1]):
                fill()

    def write(
        self,
        model: str,
        arguments: dict[str, Scalar],
        flags: dict[str, Scalar],
        parallel: dict[str, tuple[int, int]],
        modules: tuple[Module, ...] = (),
        modules_key: object = None,
        config: str = "",
        view: ModelView | None = None,
        checkpoint: str = "",
        **fields: Any,
    ) -> int:
        """Write the record, and return its number.

        `modules_key` is a cheap stand-in for `modules` when the layout is looked up."""
        sink = self.sink
        self.collect()
        for (row, found), (split, one, pieces) in self._cuts.items():
            self._shelve(self._shelves(row, split), found, one.finish(*pieces), row, split)
        for kept in self._sampled.values():
            kept.flush()
        sketches = self._sketch_bytes().view(np.float32).reshape(self.batch, SKETCH_SIZE)[self.rows]
        if self._thinned:
            note("The byte budget left out some values; their digests are kept. Raise it with --budget.")
        key = (model, self.batch, tuple(self._slots), repr((arguments, flags, parallel)), modules_key, view)
        with sink.lock:
            if (layout := sink.layouts.get(key)) is None:
                slots = self._layout_slots()
                layout = sink.writer.layout(
                    Layout(
                        model=model,
                        slots=slots,
                        modules=modules,
                        arguments=arguments,
                        flags=flags,
                        parallel=parallel,
                        config=config,
                        view=view,
                        checkpoint=checkpoint,
                    )
                )
                if len(sink.layouts) >= 64:
                    sink.layouts.clear()
                sink.layouts[key] = layout
            joined = [each if isinstance(each, int) else join_chunks(each) for each in self._digests]
            digests = np.array(joined, np.uint64).reshape(-1, max(1, len(self.rows))).T
            rows = None if len(self.rows) == self.batch else tuple(self.rows)
            of_sites = np.concatenate(self._site_sketches or [np.empty((self.batch, 0), np.uint8)], axis=1)[self.rows]
            sink.write(
                digests, sketches, self._kept.values, of_sites, layout=layout, batch=self.batch, rows=rows, **fields
            )
            return sink.writer.seq - 1

    def digests_at(self, site: str) -> set[object]:
        """Once the device's results are in."""
        own = (entry[0] for entry in self._slots if len(entry) > 3 for _ in self.rows)
        return {found for name, found in zip(own, self._digests, strict=True) if name == site and type(found) is int}

    def _layout_slots(self) -> tuple[Slot, ...]:
        slots: list[Slot] = []
        for entry in self._slots:
            if len(entry) == 3:
                site, module, source = entry
                slot = replace(slots[source], site=site, role="argument", module=module, source=source, from_dtypes=())
            else:
                site, role, module, form, split, from_dtypes = entry
                slot = Slot(
                    site=site,
                    role=role,
                    module=module,
                    dtype=form.dtype,
                    shape=(form.shape[0] // self.batch, *form.shape[1:]) if split else form.shape,
                    strides=form.strides,
                    split=split,
                    from_dtypes=from_dtypes,
                )
            slots.append(slot)
        return tuple(slots)
