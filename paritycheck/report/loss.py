"""The words for the trainer's real ratio, its step's direction and its updates."""

from collections.abc import Iterator

from paritycheck.numerics.dtypes import short
from paritycheck.result.loss import Loss, UpdateSize
from paritycheck.words import counted


def ratio_line(loss: Loss | None) -> str | None:
    """What goes beside the log-prob gap, which is computed from the dumps and not taken from the loss."""
    if loss is None or (ratio := loss.ratio) is None:
        return None
    return f"the loss's own ratio is {ratio.ratio_abs_minus_1:.1e} from 1, with {ratio.clipfrac:.0%} clipped"


def loss_lines(loss: Loss | None, limit: int) -> Iterator[str]:
    if loss is None:
        return
    if ratio := loss.ratio:
        yield (
            f"The ratio that the loss used, over {ratio.samples} on-policy samples: |ratio - 1| has a mean of "
            f"{ratio.ratio_abs_minus_1:.1e} and reaches {ratio.largest:.1e}"
            + ("." if ratio.allowed is None else f", where the dumps allow {ratio.allowed:.1e}.")
        )
        bounds = f"{ratio.clip[0] - 1:+.3g} to {ratio.clip[1] - 1:+.3g}"
        whose = "the loss's own range" if ratio.own_clip else "a clip range"
        yield f"Clipped: {ratio.clipfrac:.0%}, by {whose} of {bounds}."
    if direction := loss.direction:
        scale = "" if direction.guidance_scale is None else f" Its guidance scale is {direction.guidance_scale:.3g}."
        yield (
            f"The trainer's step against the rollout's noise, over {direction.samples} samples: "
            f"the sine of the angle is at most {direction.largest_sine:.1e}.{scale}"
        )
    if loss.compared_updates:
        yield f"Updates whose gradients were compared between the runs: {loss.compared_updates}."
    yield from loss.remarks
    if known := [update for update in loss.updates if update.norm_before_clipping is not None]:
        norms = [update.norm_before_clipping or 0.0 for update in known]
        bitten = sum(update.norm_before_clipping != update.gradient_norm for update in known)
        yield (
            f"The gradient's norm before clipping: {min(norms):.3g} to {max(norms):.3g}. "
            f"The clip bit in {bitten} of {counted(len(known), 'update')}."
        )
    if loss.updates:
        some = f" Here are {limit} of {len(loss.updates)} updates; --json has all." if loss.updates[limit:] else ""
        yield f"Changed is the share of the elements with a gradient that an update changed.{some}"


def update_table(loss: Loss | None, limit: int) -> list[tuple[str, ...]]:
    updates = loss.updates[:limit] if loss else ()
    dtypes = list(dict.fromkeys(dtype for update in updates for dtype in update.changed_in))

    def row(update: UpdateSize) -> tuple[str, ...]:
        norm = "not finite" if update.gradient_norm is None else f"{update.gradient_norm:.3g}"
        shares = (update.changed, *map(update.changed_in.get, dtypes))
        return (str(update.update), norm, *("-" if share is None else f"{share:.1%}" for share in shares))

    header = ("update", "gradient norm", "changed", *(f"as {short(dtype)}" for dtype in dtypes))
    return [header, *map(row, updates)] if updates else []
