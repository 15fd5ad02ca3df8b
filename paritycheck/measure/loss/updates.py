"""How much of the weights each update really changed."""

import math
from collections.abc import Collection

from paritycheck.measure.loss.accumulation import clip_factor
from paritycheck.result.loss import UpdateSize
from paritycheck.run.jobs import Job, JobUpdate

UPDATE_SITE = "update"
# The places of these in Trained.changed.
CASTS = {"bfloat16": 1, "float16": 2}


def _share(update: JobUpdate, cast: int) -> float | None:
    counts = [weight.counts(cast) for weight in update.weights.values()]
    pulled = sum(count[1] for count in counts)
    return sum(count[0] for count in counts) / pulled if pulled else None


def norm_before_clipping(update: JobUpdate, seen_in: Collection[str]) -> float | None:
    factor = clip_factor(update, may_be_scaled="float16" in seen_in)
    return update.norm / factor if factor and math.isfinite(update.norm) else None


def update_sizes(job: Job, seen_in: Collection[str]) -> list[UpdateSize]:
    """`seen_in` has the dtypes that the forward and the engine compute in."""
    casts = {dtype: place for dtype, place in CASTS.items() if dtype in seen_in}
    return [
        UpdateSize(
            update=update.number,
            gradient_norm=update.norm if math.isfinite(update.norm) else None,
            norm_before_clipping=norm_before_clipping(update, seen_in),
            changed=_share(update, 0),
            changed_in={dtype: share for dtype, at in casts.items() if (share := _share(update, at)) is not None},
        )
        for update in job.updates
        if update.is_whole
    ]
