"""From a problem and a GPU to a kernel and its configuration."""

from .choice import kernels
from .moe import MoePlan, plan_moe
from .plans import Plan, plan, plan_layer, short_cut

__all__ = ["MoePlan", "Plan", "kernels", "plan", "plan_layer", "plan_moe", "short_cut"]
