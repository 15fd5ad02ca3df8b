"""The words for `--accept`: what was let pass, and what the replay behind it covered."""

from collections.abc import Iterator

from paritycheck.numerics.dtypes import epsilon, short
from paritycheck.result import Result
from paritycheck.result.acceptance import Acceptance, Sensitivity
from paritycheck.words import counted, listed, percent


def acceptance_line(result: Result) -> str | None:
    if (acceptance := result.acceptance) is None:
        return None
    kinds = " and ".join(acceptance.kinds)
    if result.verdict != "equivalent":
        faults = f"; {counted(acceptance.faults, 'finding is', 'findings are')} something else" * bool(
            acceptance.faults
        )
        return (
            f"Accepted: {kinds}{faults}."
            if result.tensors.bit_exact < result.tensors.compared or any(one.accepted for one in result.findings)
            else f"Accepted, and not needed: {kinds}."
        )
    unequal = sum(site.compared - site.bit_exact for site in result.sites if site.accepted)
    if not unequal:
        return f"Accepted: {kinds}."
    line = f"Accepted: {kinds}. Nothing else was found in the {counted(unequal, 'unequal tensor')}"
    if not acceptance.rows_replayed:
        return f"{line}."
    rows = [(f"{counted(acceptance.rows_replayed, 'row')} replayed", acceptance.sensitivity)]
    if acceptance.rows_without_values:
        rows.append((f"{acceptance.rows_without_values} held against them", acceptance.sensitivity_without_values))
    parts = (words + (f", where a fault of {percent(seen.worst)} would show" if seen else "") for words, seen in rows)
    return f"{line}: {'; '.join(parts)}."


def replay_lines(result: Result) -> Iterator[str]:
    acceptance = result.acceptance
    if acceptance is None or acceptance.dtype is None:
        return
    yield f"{counted(acceptance.rows_replayed, 'row')} replayed in high precision, module by module."
    others = counted(acceptance.rows_without_values, "other row")
    if (seen := acceptance.sensitivity) is not None:
        where = " in those rows" * bool(acceptance.rows_without_values)
        yield f"The smallest fault that it could have seen{where}: {_sizes(seen)}."
        if seen.in_a_token is not None:
            yield f"In a token that was not kept whole, it would see {percent(seen.in_a_token)} of the norm."
    if acceptance.envelope is not None:
        if (seen := acceptance.sensitivity_without_values) is not None:
            limit = f"from {_sizes(seen)}"
        else:
            limit = f"if it changes which modules run, or moves the output by {percent(acceptance.envelope)}"
        yield f"A fault that only one of the {others} has is seen {limit}. With --values all, every row is replayed."
    yield from _within_parents(acceptance)
    if (gap := result.log_prob) is not None:
        what = "The accepted differences" if result.verdict == "equivalent" else "The differences"
        share = f"{gap.clipfrac:.0%} of the samples are clipped at {gap.clip_range:g}."
        if gap.model_error is None:
            yield f"With {what.lower()}, the log-prob gap is {gap.log_prob_mean_abs_diff:.1e}, and {share}"
        else:
            whole = f"The whole gap is {gap.log_prob_mean_abs_diff:.1e}, and {share}"
            yield f"{what} move a log-prob by {gap.model_error:.1e}. {whole}"
    if acceptance.accuracy:
        yield f"Each side's own error, in units of {short(acceptance.dtype)}'s roundoff; one rounding is 0.4:"


def _sizes(seen: Sensitivity) -> str:
    return (
        f"{percent(seen.typical)} in the scale of a typical tensor, "
        f"and {percent(seen.worst)} at the least sensitive, {seen.worst_site}"
    )


def _within_parents(acceptance: Acceptance) -> Iterator[str]:
    if paths := acceptance.within_parents:
        yield f"Judged as part of the module around them: {counted(len(paths), 'module')} ({listed(paths)})."


def accuracy_table(result: Result, limit: int) -> list[tuple[str, ...]]:
    acceptance = result.acceptance
    if acceptance is None or acceptance.dtype is None or not acceptance.accuracy:
        return []
    unit = epsilon(acceptance.dtype) / 2
    rows = []
    for one in acceptance.accuracy[:limit]:
        alike = max(one.errors) <= 1.1 * min(one.errors)
        worse = "" if alike else result.sides[one.errors[1] > one.errors[0]]
        errors = (f"{error / unit:.2f}" for error in one.errors)
        rows.append((one.kind, str(one.modules), *errors, worse, f"{one.reach:.0%}"))
    return [("kind of module", "count", *result.sides, "worse", "of its limit"), *rows]
