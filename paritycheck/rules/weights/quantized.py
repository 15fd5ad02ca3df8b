"""quantized: one side computes a layer on weights or activations of eight bits."""

from paritycheck.measure.case import Case
from paritycheck.measure.modules.symptoms import ModuleWeights, Symptom
from paritycheck.measure.modules.weights import weight_finding
from paritycheck.numerics.dtypes import epsilon, is_float, short
from paritycheck.result import Finding
from paritycheck.rules.rule import Rule

QUANTIZED_FIX = (
    "Run both sides without quantization, or with the same. To train on it as it is, "
    "add --accept quantized --accept rounding, which still fails any larger fault."
)
# One rounding's root mean square error, as a share of the distance from 1 to the next value.
_ONE_ROUNDING = 0.21
# A step of int8 is the largest weight of a row over 127, and that is about four times the usual weight.
_INT8_ERROR = 4 / 127 / 12**0.5


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, ModuleWeights):
        return None
    held = [half.weights.get("weight") for half in (symptom.unit.left, symptom.unit.right)]
    dtypes = [one.facts.dtype for one in held if one]
    narrow = [dtype.startswith(("float8", "int8")) for dtype in dtypes]
    if sorted(narrow) != [False, True] or not is_float(dtypes[narrow.index(False)]):
        return None
    dtype = dtypes[narrow.index(True)]
    size = _ONE_ROUNDING * epsilon(dtype) if is_float(dtype) else _INT8_ERROR
    summary = (
        f"The {case.who[narrow.index(True)]}'s weight is quantized: {case.both(*map(short, dtypes))}. "
        f"That alone moves the layer's output by about {size:.1%}."
    )
    return weight_finding(RULE.id, symptom.unit, "weight", summary, QUANTIZED_FIX, True)


RULE = Rule(
    id="quantized",
    title="One side computes a linear layer on weights or activations in fp8 or int8.",
    evidence="The weight's dtype shows it. Under `--accept`, the replay also quantizes the trainer's weights and the "
    "rollout's activations in the usual ways: by tensor, row, group or block. It names the way that gives the layer's "
    "own error, and what is left of that error must be smaller than the quantization's.",
    healthy="Quantizing a rollout for speed is a choice. It biases the ratio as any other difference of its size does.",
    fix=QUANTIZED_FIX,
    explains={105: explain},
)
