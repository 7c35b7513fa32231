"""The derivative of each operator: one table, filled by one file for each family."""

from workbench.training.backward import Rule
from workbench.training.gradients import convolution, elementwise, movement, pooling, products, recurrent, reductions

RULES: dict[str, Rule] = {
    op: rule
    for family in (convolution, elementwise, movement, pooling, products, recurrent, reductions)
    for op, rule in family.RULES.items()
}
# Their results do not change when their inputs change a little.
FLAT = {
    "Shape",
    "Size",
    "Floor",
    "Ceil",
    "Round",
    "Sign",
    "Hardmax",
    "EyeLike",
    "RandomNormalLike",
    "RandomUniformLike",
}
