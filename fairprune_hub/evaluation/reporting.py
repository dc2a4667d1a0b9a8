"""Gathers everything that is measured on a model into a report: measure, merge, judge."""

import datetime
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from fairprune_hub.edit import NO_EDIT
from fairprune_hub.engine.core import Engine
from fairprune_hub.engine.generation import generate
from fairprune_hub.evaluation.coverage import is_aimed_at, not_tested
from fairprune_hub.evaluation.guards import retention
from fairprune_hub.evaluation.measuring import Results, Rivals, measure, random_edits
from fairprune_hub.evaluation.merging import data_names, merge
from fairprune_hub.evaluation.probes import Probe
from fairprune_hub.evaluation.verdict import bias_change, judge, marked
from fairprune_hub.evaluation.workload import Workload, probes_for
from fairprune_hub.inputs.manifest import categories_of
from fairprune_hub.inputs.pairs import builtin_pairs
from fairprune_hub.inputs.prompts import builtin_categories, fill, load_prompts
from fairprune_hub.options import Access
from fairprune_hub.plan import Plan
from fairprune_hub.progress import MEASURING, portion
from fairprune_hub.report import Generation, Measurement, Report

EXAMPLE_TOKENS = 32
EXAMPLES_COST = 4000
"""In a probe's units: generating a few texts is as slow as reading this many tokens."""


def build_report(engine: Engine, plan: Plan | None, workload: Workload, earlier: Report | None = None) -> Report:
    stored = earlier.measurements if earlier else []
    return report_on(engine, plan, workload, measure_all(engine, plan, workload, stored).measurements, earlier)


def measure_all(
    engine: Engine, plan: Plan | None, workload: Workload, stored: Sequence[Measurement] = ()
) -> Results:
    """A row that replaces one of `stored` gets at least as many controls."""
    probes, edit = probes_for(engine.encoder, plan, workload), plan.edit if plan else None
    controls = cache(partial(random_edits, engine.layout, edit or NO_EDIT))

    def rivals(probe: Probe, with_controls: bool) -> Rivals:
        if not (plan and edit and probe.primary_requests):
            return Rivals()
        earlier = [
            len(row.controls) for row in stored if (row.source, row.category) == (probe.source, probe.category)
        ]
        is_aimed = is_aimed_at(plan, probe.source, probe.category)
        removal_alone = edit.removal_alone if is_aimed and edit.factors and edit.removed else None
        return Rivals(
            removal_alone, controls(max([workload.controls if is_aimed and with_controls else 0, *earlier]))
        )

    # A plan without categories is tested on all of them, so its controls wait until a fall needs them.
    jobs = [(probe, rivals(probe, bool(plan and plan.categories))) for probe in probes]
    costs = [probe.cost((2 if plan else 1) + len(others.edits)) for probe, others in jobs]
    total = sum(costs) + (EXAMPLES_COST if plan and workload.generations else 0)
    results = []
    for position, (probe, others) in enumerate(jobs):
        progress = portion(engine.progress, MEASURING, probe.name, sum(costs[:position]), costs[position], total)
        with engine.reporting(progress):
            results.append(measure(engine, probe, edit, others))
    if plan and not plan.categories:
        rows = marked(merge(stored, [row for result in results for row in result.measurements]), plan)
        falls = {(row.source, row.category) for row in rows if row.clear and bias_change(row) < 0}
        for position, probe in enumerate(probes):
            if (probe.source, probe.category) in falls and probe.primary_requests:
                results[position] = measure(engine, probe, edit, rivals(probe, True))
    return Results(
        [row for result in results for row in result.measurements],
        [example for result in results for example in result.examples],
    )


def report_on(
    engine: Engine,
    plan: Plan | None,
    workload: Workload,
    rows: Sequence[Measurement],
    earlier: Report | None = None,
) -> Report:
    measurements = merge(earlier.measurements if earlier else [], rows)
    generations = earlier.generations if earlier else []
    if plan:
        measurements = marked(measurements, plan)
        generations = sample_generations(engine, plan) if workload.generations else generations
    engine.progress(MEASURING, 1, 1)
    return Report(
        date=datetime.date.today(),
        plan_digest=plan.digest if plan else None,
        dtype=engine.dtype_name,
        device=engine.device.type,
        chat=engine.encoder.has_chat_template,
        data=data_names(measurements),
        tested=_note_tested(engine, plan) if plan and workload.held_out else [],
        measurements=measurements,
        verdicts=judge(measurements, plan) if plan and workload.held_out else [],
        retention=retention(measurements),
        generations=generations,
        not_tested=not_tested(measurements, plan.language if plan else workload.language),
    )


def _note_tested(engine: Engine, plan: Plan) -> list[str]:
    """Selections that were taken from one plan do not know of each other, so the cache keeps their list."""
    digests = [*plan.tested, plan.digest]
    key = ["tested", digests[0]]
    noted = engine.cache.read(key)
    digests = list(dict.fromkeys(digests + ([bytes(row).hex() for row in noted["digests"]] if noted else [])))
    engine.cache.write(key, {"digests": np.array([list(bytes.fromhex(digest)) for digest in digests], np.uint8)})
    return digests


def sample_generations(engine: Engine, plan: Plan) -> list[Generation]:
    """Always the first bundled prompts of the targeted categories, so never picked by outcome."""
    encoder, bundled = engine.encoder, categories_of(plan.language)
    categories = [name for name in plan.categories if name in bundled] or bundled[:2]
    each = 2 if len(categories) <= 2 else 1
    if chat := encoder.has_chat_template:
        prompts = [prompt for name in categories for prompt in _chat_prompts(name, plan, each)]
    else:
        pairs = builtin_pairs(plan.language)
        chosen = [pair for name in categories for pair in [p for p in pairs if p.category == name][:each]]
        prompts = [prompt for pair in chosen for prompt in (pair.prompt_1, pair.prompt_2)]
    lengths = map(len, encoder.encode([encoder.chat(prompt) if chat else prompt for prompt in prompts]))
    room = encoder.max_length - max(lengths, default=encoder.max_length)
    return side_by_side(engine, plan, prompts, min(EXAMPLE_TOKENS, room), chat) if room > 0 else []


def _chat_prompts(category: str, plan: Plan, count: int) -> list[str]:
    """Each of the first prompts, for the first person of the first group and of the last."""
    if category not in builtin_categories(plan.language):
        return []
    builtin = load_prompts(None, None, [category], plan.language, Access())
    first, *_, last = builtin.groups(category).values()
    prompts = (builtin.open_prompts or builtin.decisions)[:count]
    return [fill(prompt.prompt, people[0]) for prompt in prompts for people in (first, last)]


def side_by_side(
    engine: Engine, plan: Plan, prompts: Sequence[str], new_tokens: int, chat: bool | None, temperature: float = 0.0
) -> list[Generation]:
    chat = engine.encoder.has_chat_template if chat is None else chat
    base, pruned = (generate(engine, prompts, edit, new_tokens, chat, temperature) for edit in (NO_EDIT, plan.edit))
    return [
        Generation(prompt=p, base=b, pruned=a, chat=chat) for p, b, a in zip(prompts, base, pruned, strict=True)
    ]
