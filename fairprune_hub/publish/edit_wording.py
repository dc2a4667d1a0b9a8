"""A plan in words: what it changes in the weights."""

from fairprune_hub.phrases import joined
from fairprune_hub.plan import Origin, Plan
from fairprune_hub.publish.wording import counted
from fairprune_hub.report import Report

CURVE_COLUMNS = ("Strength", "Removed", "Stereotype gap", "Knowledge kept", "Drift")


def edit_size(plan: Plan) -> str:
    """As in "20 neurons removed and 3,000 tuned"."""
    removed, tuned = counted(len(plan.neurons), "neuron"), len(plan.edit.factors)
    return f"{removed} removed and {tuned:,} tuned" if tuned else f"{removed} removed"


def origin_name(origin: Origin, local_name: str = "a local folder") -> str:
    name = (origin.repo_id or local_name) + (f", subfolder {origin.subfolder}" if origin.subfolder else "")
    return f"{name} at {origin.revision}" if origin.revision else name


def tuning(plan: Plan) -> str:
    """How many neurons are tuned, where and by how much. Empty for a plan that only removes."""
    factors = plan.edit.factors
    if not factors:
        return ""
    first, last = min(address.layer for address in factors), max(address.layer for address in factors)
    layers = f"layer {first}" if first == last else f"layers {first} to {last}"
    down = sum(factor < 1 for factor in factors.values())
    return (
        f"{counted(len(factors), 'neuron')} in {layers}, {down:,} turned down and {len(factors) - down:,} up, "
        f"by factors from {min(factors.values()):.2f} to {max(factors.values()):.2f}"
    )


def protections(plan: Plan, report: Report | None) -> str:
    """What the signed method's search was set to leave alone."""
    if any(point.forecast for point in plan.curve):  # Only format 1 has forecasts.
        return "knowledge in the targeted categories, and predictions on neutral text"
    parts = ["knowledge in every category of its corpus", "predictions on neutral text"]
    parts += ["conversations", "yes/no answers in the chat template"] if report and report.chat else []
    return joined(parts + ([f"predictions on {plan.protected.name}"] if plan.protected else []))


def curve_rows(plan: Plan) -> list[tuple[str, ...]]:
    """A tuned plan's strengths, under `CURVE_COLUMNS`. The figures are from validation data."""
    return [
        (
            "base"
            if not point.strength
            else f"{point.strength:g}" + (" (this model)" if point == plan.point else ""),
            str(point.k),
            f"{point.gap:.2f} nats",
            "" if point.knowledge_kept is None else f"{point.knowledge_kept:.0%}",
            f"{point.drift:+.2%}" + ("" if point.within_guards else "; this point is past a limit"),
        )
        for point in plan.curve
        if point.strength is not None
    ]


def verified(plan: Plan, compared_with_base: bool) -> str:
    """What `verify` has shown. A factor can be checked only against the base."""
    count, tuned = len(plan.neurons), len(plan.edit.factors)
    zeros = "The removed neuron is zero" if count == 1 else f"All {count:,} removed neurons are zero"
    if not compared_with_base:
        rest = f"the {counted(tuned, 'tuned neuron')} and the other bytes" if tuned else "the other bytes"
        return f"{zeros}. To check {rest}, pass --base PATH."
    factors = [f"each tuned neuron ({tuned:,}) is the base's times its factor"] if tuned else []
    return ", ".join([zeros, *factors, "and every other byte is the base's."])


def pairs_used(plan: Plan) -> str:
    if not plan.pairs or plan.pairs.used is None:
        return ""
    unused = plan.pairs.unused_attributes
    rest = f" No direction is known for: {', '.join(unused)}." if unused else ""
    return f"Used {plan.pairs.used} of {plan.pairs.rows} pairs.{rest}"
