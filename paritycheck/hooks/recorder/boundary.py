"""A call's inputs and outputs with the samples along the first axis, however the model takes them."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from paritycheck.dump import sites
from paritycheck.hooks.tensors.memory import unobserved
from paritycheck.hooks.tensors.nested import dtype_name, named_tensors, plain
from paritycheck.hooks.tensors.sheet import sketches_of
from paritycheck.model.roles import Described, Stated, are_offsets, find_latent, named_role, names_time, view_of
from paritycheck.model.view import Batch, ModelView

# A tensor as it was given, or one for each sample.
Rows = Tensor | list[Tensor]
Named = list[tuple[str, Rows]]


def _first(value: Rows) -> Tensor:
    return value[0] if isinstance(value, list) else value


def _whole(site: str, tensor: Tensor) -> Described:
    return Described(site, dtype_name(tensor.dtype), tuple(tensor.shape))


@dataclass
class Boundary:
    stated: Stated
    size: int
    batch: Batch = "first"
    # The latent comes first.
    inputs: Named = field(default_factory=list)
    # Every tensor that the model was given.
    given: list[tuple[str, Tensor]] = field(default_factory=list)
    # The site of a timestep that was given as a Python number.
    number: str | None = None
    # For packed sequences: each total length, with where its samples begin and end.
    offsets: dict[int, list[int]] = field(default_factory=dict)

    @property
    def latent(self) -> Tensor:
        """The whole batch, or else the first sample as a batch of one."""
        latent = self.inputs[0][1]
        found = plain(_first(latent))
        assert found is not None
        with unobserved():
            return found.detach()[None] if isinstance(latent, list) else found

    @property
    def learned(self) -> tuple[str, ...]:
        """The sites whose tensor requires grad."""
        found = {site for site, tensor in self.given if tensor.requires_grad}
        return tuple(site for site, value in self.inputs if site in found or _first(value).requires_grad)

    def sketches(self) -> Tensor:
        if isinstance(latent := self.inputs[0][1], list):
            with unobserved():
                return torch.cat([sketches_of(plain(item), 1) for item in latent])
        return sketches_of(self.latent, self.size)

    def described(self, named: Named) -> tuple[Described, ...]:
        """By the shape of one row. Where rows differ in length, any serves."""

        def row(value: Rows) -> tuple[int, ...]:
            if isinstance(value, list):
                return (1, *value[0].shape)
            return (1, *value.shape[1:]) if value.shape[:1] == (self.size,) else tuple(value.shape)

        return tuple(Described(site, dtype_name(_first(value).dtype), row(value)) for site, value in named)

    def view(self, outputs: Named) -> ModelView:
        cut = tuple(site for site, value in (*self.inputs, *outputs) if isinstance(value, list))
        return view_of(self.described(self.inputs), self.described(outputs), self.stated, self.batch, cut)

    def timesteps(self) -> list[float]:
        """Each sample's. Where tokens have their own, it is the largest."""
        value = next((value for site, value in self.inputs if site in self.view([]).timesteps), None)
        parts = [plain(part) for part in (value if isinstance(value, list) else [value]) if part is not None]
        found: list[float] = []
        with unobserved():
            for part in (part for part in parts if part is not None and part.numel()):
                count = self.size if len(parts) == 1 and part.shape[:1] == (self.size,) else 1
                found += part.detach().reshape(count, -1).float().nan_to_num().amax(1).tolist()
        return found if len(found) == self.size else (found[:1] or [0.0]) * self.size

    def outputs(self, result: Any) -> Named:
        found = self.cut(sites.OUTPUT, result, is_output=True)
        return [(sites.output_site(index), value) for index, (_, value) in enumerate(found)]

    def cut(self, name: str, value: Any, is_output: bool = False) -> Named:
        """The tensors in a value, with those that hold every sample in another way than a stack cut into rows."""
        if self.batch in ("second", "packed"):
            return [(site, self._rows(site, tensor)) for site, tensor in named_tensors(name, value)]
        if self.batch == "list" or self.size > 1:
            return named_tensors(name, value, rows=lambda site, items: self._items(site, items, is_output))
        return [*named_tensors(name, value)]

    def _items(self, site: str, items: list[Any], is_output: bool) -> Named | None:
        if len(items) != self.size:
            return None
        rows = [named_tensors(site, item) for item in items]
        if not rows[0] or any([name for name, _ in row] != [name for name, _ in rows[0]] for row in rows):
            return None
        shapes = [tensor.shape for row in rows for _, tensor in row]
        if self.batch != "list":
            # Beside a stack of latents, a list usually holds something else for the whole batch, such as layers.
            latent = self.latent.shape[1:]
            is_text = len(latent) > 1 and all(len(shape) == 2 and shape[1] == shapes[0][1] for shape in shapes)
            is_text &= named_role(_whole(site, rows[0][0][1])) is None and {*shapes} != {(self.size, shapes[0][-1])}
            if not (all(shape == latent for shape in shapes) if is_output else is_text):
                return None
        return [(name, [row[place][1] for row in rows]) for place, (name, _) in enumerate(rows[0])]

    def _rows(self, site: str, given: Tensor) -> Rows:
        if (tensor := plain(given)) is None:
            return given
        with unobserved():
            tensor, shape = tensor.detach(), tensor.shape
            if self.batch == "second":
                return list(tensor.unbind(1)) if len(shape) > 2 and shape[1] == self.size else given
            if _are_offsets(site, tensor) and len(tensor) == self.size + 1:
                return tensor.diff()
            tensor = tensor[0] if len(shape) > 1 and shape[0] == 1 else tensor
            ends = self.offsets.get(len(tensor)) if shape else None
            return given if ends is None else [tensor[start:end] for start, end in pairwise(ends)]


def _are_offsets(site: str, tensor: Tensor) -> bool:
    return are_offsets(site) and tensor.dim() == 1 and not tensor.is_floating_point()


def _offsets(given: list[tuple[str, Tensor]]) -> dict[int, list[int]]:
    """Reading them waits for the device, as the model's own attention does."""
    with unobserved():
        lists = [tensor.tolist() for site, tensor in given if _are_offsets(site, tensor) and len(tensor) > 1]
    return {ends[-1]: ends for ends in lists if ends[0] == 0 and all(a < b for a, b in pairwise(ends))}


def _listed_latent(arguments: dict[str, Any], latent: Tensor) -> list[Any] | None:
    def holds(value: Any) -> bool:
        return value is latent or (type(value) is list and any(item is latent for item in value))

    return next((value for value in arguments.values() if type(value) is list and any(map(holds, value))), None)


def _find_batch(boundary: Boundary, arguments: dict[str, Any], latent: Tensor) -> None:
    """The timestep has one entry for each sample, or one for all, and so shows which axis is the batch."""
    wholes = (_whole(site, tensor) for site, tensor in boundary.given if tensor.dim())
    count = next((one.shape[0] for one in wholes if named_role(one, boundary.stated) == "timestep"), 1)
    if (items := _listed_latent(arguments, latent)) is not None:
        # A list may also hold one batch, or the batches of several latents.
        if count == len(items) > 1 or count == 1 < max(len(latent), len(items)) or count != len(latent):
            boundary.batch, boundary.size = "list", len(items)
        return
    offsets = _offsets(boundary.given) if latent.dim() == 2 or (latent.dim() == 3 and len(latent) == 1) else {}
    if (ends := offsets.get(latent.shape[-2] if offsets else 0)) and (latent.dim() == 2 or len(ends) > 2):
        boundary.batch, boundary.size = "packed", len(ends) - 1
        boundary.offsets = {total: own for total, own in offsets.items() if len(own) == len(ends)}
    elif latent.dim() == 3 and len(latent) != count == latent.shape[1]:
        boundary.batch, boundary.size = "second", count


def boundary_of(arguments: dict[str, Any], stated: Stated) -> Boundary | None:
    """None for a call without a floating-point tensor that has rows."""
    given = [pair for name, value in arguments.items() for pair in named_tensors(sites.input_site(name), value)]
    place = find_latent(tuple(_whole(site, tensor) for site, tensor in given), stated)
    if place is None or (latent := plain(given[place][1])) is None or len(latent) == 0:
        return None
    boundary = Boundary(stated, len(latent), inputs=[given[place]], given=given)
    _find_batch(boundary, arguments, given[place][1])
    inputs = [pair for name, value in arguments.items() for pair in boundary.cut(sites.input_site(name), value)]
    if boundary.batch == "list" and not isinstance(dict(inputs).get(given[place][0], []), list):
        # The samples' own lists are unlike each other, so the call is recorded as one row.
        return Boundary(stated, 1, inputs=[given[place], *given[:place], *given[place + 1 :]], given=given)
    if boundary.batch == "list":
        # A sample's own list has its reference images first.
        argument = sites.without_item(given[place][0])
        place = max(index for index, (site, _) in enumerate(inputs) if sites.without_item(site) == argument)
    else:
        place = next(index for index, (site, _) in enumerate(inputs) if site == given[place][0])
    boundary.inputs = [inputs.pop(place), *inputs]
    if not any(names_time(site) for site, _ in given):
        _add_number(boundary, arguments)
    return boundary


def _add_number(boundary: Boundary, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if type(value) in (int, float) and abs(value) < 2**31 and (names_time(name) or name in dict(boundary.stated)):
            boundary.number = sites.input_site(name)
            dtype = torch.float32 if type(value) is float else torch.int64
            with unobserved():
                boundary.inputs.append((boundary.number, torch.tensor(value, dtype=dtype, device="cpu")))
            return
