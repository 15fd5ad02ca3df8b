"""update: equal gradients lead to different weights. The checks of `gradient` find it, where those agree."""

from paritycheck.rules.rule import Rule

RULE = Rule(
    id="update",
    needs="training",
    title="Equal gradients lead to different weights, between replicas or between two runs.",
    evidence="Up to 1,024 evenly spaced elements of each weight are read before and after each step of the "
    "optimizer. Steps with no backward pass between them count as one update.",
    healthy="Ranks that take updates of their own and agree again later, as in local SGD, pass.",
    fix="Compare the learning rates, the optimizers' state, the master weights' dtype and the weights that "
    "each rank starts from.",
    rank=60,
)
