"""The known families."""

from paritycheck.families._family import Family
from paritycheck.families._sd3 import SD3


def family_of(qualified_class_name: str) -> Family | None:
    name = qualified_class_name.rpartition(".")[2]
    return next((family for family in (SD3,) if name in family.classes), None)
