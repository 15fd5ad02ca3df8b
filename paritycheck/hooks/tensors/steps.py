"""Write a denoising step, whichever side took it."""

from typing import Any

import torch
from torch import Tensor

from paritycheck.dump.fingerprints import digest
from paritycheck.dump.schema import Scalar
from paritycheck.dump.sites import STD, step_site, usual_site
from paritycheck.hooks.capture.sink import Sink
from paritycheck.hooks.tensors.memory import unobserved
from paritycheck.hooks.tensors.nested import dtype_name, plain
from paritycheck.hooks.tensors.sheet import Sheet

# These are one number for each row, however a trainer has shaped them for broadcasting.
_PER_ROW = ("std", "log_prob", "sigma", "sigma_next")
_ZERO = digest(memoryview(bytes(4)))


def _widened(name: str, tensor: Tensor, batch: int) -> Tensor:
    with unobserved():
        tensor = tensor.detach().float() if tensor.is_floating_point() else tensor.detach()
        if name in _PER_ROW and tensor.numel() in (1, batch):
            return tensor.reshape(-1, 1).expand(batch, 1).reshape(batch)
        return tensor


def open_step(sink: Sink, batch: int, sample: Tensor | None, row_fraction: float) -> Sheet:
    return Sheet(sink, batch, None if sample is None else plain(sample), row_fraction)


def add_tensors(sheet: Sheet, tensors: dict[str, Any], judged: bool = True) -> None:
    """Add each as `step.<name>`, widened to float32. A number counts as a tensor, and anything else is left out.

    What is not judged is added as `usual(<name>)`, without its values.
    """
    site, role = (step_site, "step") if judged else (usual_site, "argument")
    for name, value in tensors.items():
        if isinstance(value, float | int):
            value = torch.tensor(float(value), device="cpu")
        if isinstance(value, Tensor) and (tensor := plain(value)) is not None:
            widened = _widened(name, tensor, sheet.batch)
            sheet.add(site(name), role, "", widened, judged, (dtype_name(tensor.dtype),), whole=name == "sigmas")


def write_step(
    sheet: Sheet, function: str, settings: dict[str, Scalar], parallel: dict[str, tuple[int, int]], **fields: Any
) -> None:
    fields = {"kind": "step", "side": sheet.sink.settings.side} | fields
    sheet.write(function, settings, {}, parallel, **fields)
    with sheet.sink.lock:
        sheet.sink.sample.stepped(noisy=sheet.digests_at(STD) != {_ZERO})
