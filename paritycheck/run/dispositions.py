"""What can become of a captured row, step or site, what that does to the verdict, and the evidence for it."""

from enum import Enum

from paritycheck.result import Standing


class Disposition(Enum):
    """The evidence of a doubt or a fault follows a count and a noun, as in "3 train rows"."""

    JUDGED = "judged", "They were compared with the other side's."
    NOISED = (
        "judged",
        "They are the rollout's samples with new noise, so their prompts, timesteps and noise were judged.",
    )
    OLD_POLICY = "judged", "They are NFT's old policy, which is judged by its weights."
    JOINED = "excused", "They are other ranks' parts of a sharded call, and are judged with it."
    WARM_UP = "excused", "The engine marked them as its warm-up."
    UNTRAINED = "excused", "No judged row or step of the other side has them as its partner."
    OTHER_SIDE = "excused", "The other path holds this side alone, and is compared in its place."

    NO_ROLLOUT = "excused", "They are an NFT trainer's, and no rollout was captured with it."
    REFERENCE = "excused", "They are another model's, ran with the adapter off, or are labelled as a reference."
    SWAPPED = "excused", "They ran without grad on other weights than the passes with grad between the same updates."
    IGNORED = "excused", 'The program labelled them "ignore".'
    STRAY = "excused", "They ran without grad on inputs that no rollout had, as a warm-up or an evaluation does."
    OFF_POLICY = "excused", "An update lies between them and their rollout, so only their inputs were judged."
    LEFT_OUT = "excused", "The other side's row filter, window or byte budget left out their partners."
    ROW_NOT_JUDGED = "excused", "They belong to rows that were not judged."
    UNOBSERVED = "excused", "The other side's step was not observed."
    NO_CALL = "excused", "No captured call of the DiT fed them."

    ONE_SIDED = "excused", "The other side has no such site. What follows from it is compared."
    INCOMPARABLE = "excused", "They have one name and two meanings, or are tables that one side cut into rows."
    SHARDED = "excused", "They are sharded, and their values were not kept."
    CONSULTED = "excused", "They are judged through the sigmas in use or the log-prob, and not by their bits."

    UNPAIRED = "fault", "have no partner"
    MISSING_BRANCH = "fault", "lack a CFG branch that the rollout ran"
    REPLICAS_DISAGREE = "fault", "differ from another replica's with the same inputs, with no update between them"
    OTHER_SETTINGS = "fault", "were taken with other settings than their partners"
    LOG_PROB = "fault", "have a log-prob that their tensors and rounding do not explain"

    ORDER_IN_DOUBT = (
        "doubt",
        (
            "differ, and nothing shows whether an optimizer step came between them and their rollout on another host. "
            "Check the weight sync, or capture the engine and the trainer on one host"
        ),
    )
    PARTNER_IN_DOUBT = "doubt", "have no partner among what was captured"
    SAMPLE_IN_DOUBT = "doubt", "have none of the rollout's prompts, and too much noise to show which sample they hold"
    BUDGET_IN_DOUBT = (
        "doubt",
        (
            "have the starting noise of a rollout row and another cond. Either that is a fault, or the byte budget "
            "left out their partners. Raise the rollout's --budget"
        ),
    )
    BRANCH_IN_DOUBT = "doubt", "lack a CFG branch, which may be in what the dump lacks. Capture the run to its end"
    STRAY_IN_DOUBT = (
        "doubt",
        (
            "ran without grad and have no partner, and no row with grad was judged. Capture a pass with grad, with a "
            "larger "
            '--budget if need be, or name this one with paritycheck.label("ignore")'
        ),
    )
    STEP_IN_DOUBT = (
        "doubt",
        ("have no partner, though the other side's step was observed elsewhere. Give every step function to --tap"),
    )
    PART_MISSING = "doubt", "are of sharded calls that lack a rank's part. Copy every host's folders into the dump"
    NO_OUTPUT = "doubt", "have no output of the DiT that could be compared"
    NOT_FINITE = (
        "doubt",
        (
            "have NaN in the DiT's output on both sides, where equal bits show nothing. Find where the NaN begins, "
            "with `paritycheck show DUMP SITE`"
        ),
    )

    def __init__(self, effect: Standing, evidence: str) -> None:
        self.effect, self.evidence = effect, evidence

    @property
    def key(self) -> str:
        """Its name in reports."""
        return self.name.lower().replace("_", "-")
