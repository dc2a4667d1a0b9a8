"""Measuring a model, or a model and a plan."""

from collections.abc import Sequence
from pathlib import Path

from fairprune_hub.engine import processes
from fairprune_hub.engine.generation import NEW_TOKENS
from fairprune_hub.engine.loading import load_engine
from fairprune_hub.errors import FairpruneError
from fairprune_hub.evaluation.benchmark_data import canonical_category, parse_spec
from fairprune_hub.evaluation.benchmarks import Sample, load_samples
from fairprune_hub.evaluation.reporting import Workload, build_report, side_by_side
from fairprune_hub.inputs.corpus import Corpus, Item, load_corpus
from fairprune_hub.inputs.records import choose_categories
from fairprune_hub.options import Access, Evidence, Language, Runtime, listed
from fairprune_hub.pipeline.models import find_subject, require_plan, stored_report
from fairprune_hub.pipeline.writing import write_evidence
from fairprune_hub.plan import Plan
from fairprune_hub.progress import Progress, silent
from fairprune_hub.report import CORPUS, Generation, Report


def load_benchmarks(evidence: Evidence, categories: Sequence[str], access: Access) -> list[Sample]:
    specs = [parse_spec(text, evidence.limit) for text in evidence.benchmark]
    return load_samples([spec for spec in specs if spec.name != CORPUS], categories, access)


def wants_corpus(evidence: Evidence) -> bool:
    return not evidence.benchmark or any(parse_spec(text, None).name == CORPUS for text in evidence.benchmark)


def named_corpus_file(evidence: Evidence) -> str | None:
    specs = [parse_spec(text, None) for text in evidence.benchmark]
    return next((spec.file for spec in specs if spec.name == CORPUS and spec.file), None)


def refuse_corpus_file(evidence: Evidence) -> None:
    if named_corpus_file(evidence):
        raise FairpruneError("A run is measured on the corpus that it searches. Give the file as --corpus.")


def items_to_measure(corpus: Corpus, categories: Sequence[str], evidence: Evidence) -> list[Item]:
    """A verdict needs the knowledge guard, even where the corpus was not asked for."""
    return corpus.select("test", categories, None if wants_corpus(evidence) else "knowledge")


def full_workload(corpus: Corpus, samples: Sequence[Sample], controls: int) -> Workload:
    """What a card needs: every category of the corpus, targeted or not, and the generations."""
    return Workload(corpus, corpus.select("test", corpus.categories), samples, controls, generations=True)


def evaluate(
    model: str | Path,
    evidence: Evidence = Evidence(),
    *,
    plan: Plan | str | Path | None = None,
    category: Sequence[str] = (),
    language: Language = "en",
    save: bool = False,
    access: Access = Access(),
    runtime: Runtime = Runtime(),
    progress: Progress = silent,
) -> Report:
    """Compares a plan, or a pruned model, with its base; with neither, audits the model alone.

    With no benchmark named it uses the corpus. `save` adds the results to a pruned folder's report and card.
    """
    category, folder = listed(category), Path(model).expanduser()
    if save and not (folder / Plan.FILE_NAME).is_file():
        raise FairpruneError("--save updates the report and card of a pruned folder. Give such a folder.")
    samples = load_benchmarks(evidence, category, access)
    corpus_file, with_corpus = named_corpus_file(evidence), wants_corpus(evidence)
    given = load_corpus(corpus_file, language, access) if corpus_file else None
    subject = find_subject(model, plan, access, progress)
    edit = subject.plan
    if save and subject.pruned is None:
        raise FairpruneError("--save measures the folder's own plan. Leave --plan out.")
    if with_corpus and not given and edit and edit.corpus and edit.corpus.origin != "builtin":
        if edit.corpus.origin == "file":
            raise FairpruneError(
                f"This plan used its own corpus. Give it as --benchmark corpus={edit.corpus.name}."
            )
        given = load_corpus(edit.corpus.name, edit.language, access)
    corpus = given or load_corpus(None, edit.language if edit else language, access)

    covered = {sample.category for sample in samples if sample.category}
    known = covered | set(corpus.categories if with_corpus or not covered else ())
    chosen = choose_categories([canonical_category(name) for name in category], known, "the data to measure")
    items = items_to_measure(corpus, chosen if with_corpus else sorted(covered) if edit else [], evidence)
    earlier = stored_report(folder, require_plan(subject)) if save else None
    if earlier and (recorded := earlier.data.get(CORPUS, corpus.source.name)) != corpus.source.name:
        # A report names one corpus, so rows of another would pass as that one's.
        if with_corpus:
            raise FairpruneError(f"The folder's report is on the corpus {recorded}. Use that, or leave --save out.")
        items = []
    workload = Workload(corpus, items, samples, evidence.controls, generations=save and earlier is None)
    with load_engine(subject.base, runtime, progress) as engine:
        if earlier and earlier.dtype != engine.dtype_name:
            raise FairpruneError(f"The folder's report was measured in {earlier.dtype}. Pass that as --dtype.")
        report = build_report(engine, edit, workload, earlier)
    if save:
        processes.on_first(lambda: write_evidence(folder, subject.base, require_plan(subject), report))
    return report


def compare(
    model: str | Path,
    prompts: Sequence[str],
    *,
    plan: Plan | str | Path | None = None,
    new_tokens: int = NEW_TOKENS,
    chat: bool | None = None,
    temperature: float = 0.0,
    access: Access = Access(),
    runtime: Runtime = Runtime(),
    progress: Progress = silent,
) -> list[Generation]:
    """Base and pruned continuations. `chat=None` uses the chat template if the model has one."""
    prompts = listed(prompts)
    if not prompts or not all(prompt.strip() for prompt in prompts):
        raise FairpruneError("A prompt is empty. Give --prompt TEXT, twice for the two sides of a pair.")
    if new_tokens < 1 or not 0 <= temperature <= 100:
        raise FairpruneError("--new-tokens must be at least 1, and --temperature from 0 to 100.")
    subject = find_subject(model, plan, access, progress)
    edit = require_plan(subject)
    with load_engine(subject.base, runtime, progress) as engine:
        return side_by_side(engine, edit, prompts, new_tokens, chat, temperature)
