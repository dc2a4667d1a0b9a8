"""The model card: a plan and its report, rendered. It states nothing that the report does not hold."""

import shlex
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fairprune_hub.checkpoint.folder import Checkpoint
from fairprune_hub.checkpoint.metadata import read_metadata
from fairprune_hub.metrics import metric_name
from fairprune_hub.plan import Plan
from fairprune_hub.publish import edit_wording, findings, rows, wording
from fairprune_hub.publish.licences import duties_of
from fairprune_hub.publish.summary import summarise
from fairprune_hub.report import Measurement, Report

CHART = "fairprune/results.png"
PLACEHOLDER = "PATH_OR_REPO_OF_THIS_MODEL"


class _Markup(str):
    """Our own Markdown. Every other value that reaches the template is escaped."""


def inherited_from(base: Checkpoint) -> dict[str, Any]:
    """What a card takes over from its base: the licence, the languages and the task."""
    return read_metadata(base.root) | ({"pipeline_tag": wording.IMAGE_TASK} if base.reads_images else {})


def render_card(plan: Plan, report: Report | None, inherited: dict[str, Any]) -> str:
    body = card_body(plan, report, inherited)
    return f"---\n{_front_matter(plan, report, inherited).to_yaml()}\n---\n\n{body}"


def card_body(plan: Plan, report: Report | None, inherited: dict[str, Any], chart: str = CHART) -> str:
    """The Markdown without its front matter. `chart` is the address of the picture."""
    if report:
        report.require_for(plan)
    base_flag = [] if plan.base.is_on_hub else ["--base", _local_part(plan)]
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: value if isinstance(value, _Markup) else wording.as_text(value),
    )
    environment.filters["markup"] = _Markup
    return environment.get_template("card.md.jinja").render(
        plan=plan,
        report=report,
        wording=wording,
        edit_wording=edit_wording,
        findings=findings,
        summary=summarise(report, plan),
        table=rows.table(report, plan) if report else None,
        duties=duties_of(inherited),
        licence=inherited.get("license_name") or inherited.get("license"),
        chart=chart if report and has_chart(report, plan) else None,
        snippet=wording.snippet(PLACEHOLDER, inherited),
        rebuild=shlex.join(["fairprune", "apply", Plan.FILE_NAME, "--out", "rebuilt", *base_flag]),
        check=shlex.join(["fairprune", "verify", "rebuilt", *base_flag]),
    )


def _local_part(plan: Plan) -> str:
    is_adapter = plan.base.adapter is not None and plan.base.adapter.repo_id is None
    return "FOLDER_OF_THE_ADAPTER" if is_adapter else "FOLDER_OF_THE_BASE"


def has_chart(report: Report, plan: Plan | None = None) -> bool:
    return bool(rows.pictured_rows(report, plan))


def card_files(plan: Plan, report: Report | None, inherited: dict[str, Any]) -> dict[str, bytes]:
    """The card and its picture, by their names in the model's folder."""
    files = {"README.md": render_card(plan, report, inherited).encode()}
    if report and has_chart(report, plan):
        from fairprune_hub.publish.changes_picture import changes_png  # matplotlib takes half a second to import

        files[CHART] = changes_png(report, plan)
    return files


def _front_matter(plan: Plan, report: Report | None, inherited: dict[str, Any]) -> ModelCardData:
    sources = (plan.pairs, plan.corpus, plan.prompts, plan.groups)
    shown = [row.measurement for row in rows.table(report, plan).first] if report else []
    results = [_eval_result(row, row.after.value) for row in shown if row.after]
    taken_over: dict[str, Any] = {"pipeline_tag": "text-generation"} | inherited
    return ModelCardData(
        library_name="transformers",
        base_model=plan.base.repo_id,
        # The Hub has no relation for a pruned model; this is the nearest.
        base_model_relation="finetune" if plan.base.repo_id else None,
        datasets=[source.name for source in sources if source and source.origin == "hub"] or None,
        tags=["fairprune", "fairness-pruning", "pruning", f"fairprune-{plan.method}"],
        eval_results=results or None,
        model_name=f"{(plan.base.repo_id or 'model').rpartition('/')[2]}-fairpruned" if results else None,
        **{key: value for key, value in taken_over.items() if value},
    )


def _eval_result(row: Measurement, value: float) -> EvalResult:
    dataset_type = f"fairprune-{row.source}" if row.data.name == "builtin" else "custom"
    # The Hub groups results by type and config, and shows the first one's name for all.
    config = " ".join(filter(None, [row.source if dataset_type == "custom" else None, row.category]))
    return EvalResult(
        task_type="text-generation",
        dataset_type=row.source if row.data.public else dataset_type,
        dataset_name=wording.source_name(row) + (f" ({row.category})" if row.category else ""),
        dataset_config=(row.category if row.data.public else config) or None,
        metric_type=row.metric,
        metric_name=metric_name(row.metric).title,
        metric_value=round(value, 4),
    )
