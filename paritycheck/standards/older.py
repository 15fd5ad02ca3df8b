"""Standards that were recorded before a framework's step was in the table of frameworks do not have that step."""

from collections.abc import Sequence

from paritycheck.dump.reader import Event

# The step functions that every release has recorded without being asked to.
_ALWAYS_TAPPED = (".sde_step_with_logprob", ".flow_sde_sampling")


def without_newer_steps(events: Sequence[Event]) -> list[Event]:
    def is_newer(event: Event) -> bool:
        asked = (tap.replace(":", ".") for tap in event.folder.process.taps)
        return event.record.kind == "step" and not event.layout.model.endswith((*_ALWAYS_TAPPED, *asked))

    return [event for event in events if not is_newer(event)]
