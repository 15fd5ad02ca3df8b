"""nothing-judged: no row of one side could be compared with a row of the other."""

from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.measure.modules.roots import MODEL
from paritycheck.measure.nft.weights import Agreements
from paritycheck.pairing.stage import Pairing
from paritycheck.result.entry import Entry, doubt
from paritycheck.rules.coverage.idle_window import idle_window
from paritycheck.rules.rule import Rule
from paritycheck.run.dispositions import Disposition
from paritycheck.run.rows import rows_of, time_of
from paritycheck.words import counted


def _check(case: Case) -> Iterator[Entry]:
    matching, run = case.judgement.matching, case.run
    if matching.pairs or case.noised:
        return
    in_doubt = case.judgement.ledger.count("row", Disposition.ORDER_IN_DOUBT, Disposition.BUDGET_IN_DOUBT)
    if run.is_window and not (run.gaps or in_doubt or matching.pairing.partners.unpaired):
        yield idle_window(run)
    may_sample = any(sides.samplers.unshown for sides in run.split)
    why = _why_nothing_was_judged(matching.pairing) + _weights(case)
    yield doubt(RULE.id, why, command=case.with_a_tap if may_sample else None)


def _weights(case: Case) -> str:
    """Weights need no pairs, and they show whether the dumps belong together."""
    trained = [row for row in case.rows[0] if row.record.grad]
    if not (case.is_training and trained and case.rows[1]):
        return ""
    found = Agreements().of(min(trained, key=time_of), min(case.rows[1], key=time_of))
    if differing := found.modules.get("differs"):
        where = f"{len(differing)} of {counted(found.count, 'module')}, such as {differing[0].path or MODEL}"
        return f". The two sides also begin with other weights, in {where}"
    return ". The two sides begin with the same weights" * found.is_shown


def _why_nothing_was_judged(pairing: Pairing) -> str:
    partners = pairing.partners
    reasons = set(partners.set_aside.values())
    if not pairing.training:
        return "No row of one run has a partner in the other. They are unrelated, or start from other seeds"
    unshown = {row.key for sides in pairing.run.split for row in rows_of(sides.samplers.unshown)}
    if any(row.key in unshown for row, _ in partners.unpaired):
        return (
            "The trainer's process has a pass without grad on the latents that it trains, and nothing shows that this "
            "pass made them: it may only recompute old log-probs. If it is the sampler, give its step function to "
            "--tap, "
            'or put it inside `with paritycheck.label("rollout")`. If not, give the rollout\'s dump as a second path'
        )
    if Disposition.OFF_POLICY in reasons or partners.in_doubt:
        return "No paired train row is known to be on-policy: an optimizer step lies between each and its rollout"
    if any(match.candidates for _, match in partners.unpaired):
        return (
            "No row paired: the train rows have the rollout's latents, but the prompt's embeddings of none of its "
            "rows. Give the trainer those that the rollout used"
        )
    if partners.unpaired:
        return (
            f"There is nothing to pair: none of the {len(partners.unpaired)} train rows has a rollout row's latent. "
            "The dumps may be unrelated, or the latents changed on their way"
        )
    if reasons & {Disposition.LEFT_OUT, Disposition.BUDGET_IN_DOUBT}:
        return "A row filter or the byte budget left out every train row's partner. Raise them, equally on both sides"
    if Disposition.STRAY in reasons:
        return (
            "The trainer made no call with grad on a rollout's row. Capture it further, with a larger --budget if "
            "need be"
        )
    return "No train row is the policy's: no model was called with grad, or held by an optimizer, with its adapter on"


RULE = Rule(
    id="nothing-judged",
    effect="doubt",
    title="No row of one side could be compared with a row of the other.",
    evidence="The dumps may be unrelated, every trained row may be off-policy, or a pass without grad may be a "
    "sampler that nothing shows to be one. The message says which.",
    fix="Check the paths, and capture the first update after a rollout. Give a sampler's step to `--tap`, or "
    'put it inside `paritycheck.label("rollout")`.',
    checks=(_check,),
    rank=20,
)
