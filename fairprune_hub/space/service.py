"""What a visitor can ask for, from the page or the API. Each request becomes a job, and returns at once."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fairprune_hub import progress
from fairprune_hub.audit_record import Audit
from fairprune_hub.errors import FairpruneError
from fairprune_hub.options import Access, Runtime
from fairprune_hub.pipeline import exploring
from fairprune_hub.plan import Plan
from fairprune_hub.publish.push import Destination
from fairprune_hub.report import Generation, Report
from fairprune_hub.space import admission, controls
from fairprune_hub.space.disk import Disk, HeldFile
from fairprune_hub.space.jobs import Job, Kind, Lane
from fairprune_hub.space.results import EXAMPLE_FOLDER, Result, Search, Tested, load_example
from fairprune_hub.space.settings import Settings
from fairprune_hub.space.visitors import Visitor, Visitors
from fairprune_hub.space.worker import Value

TIDY_SECONDS = 600
WRITE_STEPS = {progress.WRITING: 0}


@dataclass(frozen=True)
class Caller:
    visitor: Visitor
    token: str | None
    """From their sign-in. It lives as long as the request and its job."""


class Service:
    def __init__(self, hosted: bool) -> None:
        self.hosted, self.disk = hosted, Disk()
        self.visitors = Visitors(load_example(EXAMPLE_FOLDER))
        # One model is in memory at a time. Writing and pushing need none, and so wait for none.
        self._models = Lane(self.disk.root, hosted, exploring.SLOW_IMPORTS, self._tidy_after_model)
        self._files = Lane(self.disk.root, hosted, (), self._tidy)
        self._closed = threading.Event()
        threading.Thread(target=self._keep_tidy, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._models.close()
        self._files.close()
        self.disk.close()

    def explain(self, error: object) -> str:
        return controls.for_visitor(str(error), self.hosted, self.disk.root)

    def estimate(self, token: str | None, model: str, categories: int, method: str) -> str:
        admitted = admission.admit(admission.model_name(model), self._access(token), self.hosted)
        if not admitted.parameters:
            return "Its size is known once it has been fetched."
        minutes = admitted.minutes(categories if method == "signed" else 0)
        return (
            f"{admitted.parameters / 1e6:,.0f} million parameters, {admitted.download_bytes / 1e6:,.0f} MB to "
            f"download. A fix takes roughly {minutes} min on two CPU cores, and less on a GPU."
        )

    def audit(self, caller: Caller, settings: Settings) -> Job[Audit]:
        files = {source: held.path for source, held in settings.files.items()}
        asked = (settings.model, settings.categories, settings.language, files)

        def work(job: Job[Audit]) -> Audit:
            access = self._admitted(caller, settings.model, with_base=True)
            step = partial(exploring.check, *asked, access, self._runtime(caller))
            return self._models.call(job, progress.MEASURE_STEPS, step)

        return self.visitors.start(caller.visitor, Job("audit", settings), work)

    def run(self, caller: Caller, settings: Settings) -> Job[Search]:
        selection = settings.selection()

        def work(job: Job[Search]) -> Search:
            access = self._admitted(caller, settings.model)
            step = partial(exploring.study, settings.model, selection, access, self._runtime(caller))
            return Search(job.id, settings, self._models.call(job, progress.STUDY_STEPS, step))

        return self.visitors.start(caller.visitor, Job("run", settings), work)

    def test(self, caller: Caller, result: Result) -> Job[Report]:
        return self._start(caller, "test", result, lambda job: self._tested(job, caller, result))

    def validate(self, caller: Caller, result: Result) -> Job[Report]:
        return self._start(caller, "validate", result, lambda job: self._measure(job, caller, result, False))

    def tell(self, caller: Caller, result: Result, label: str) -> Job[list[tuple[str, str, float]]]:
        plan = result.selected
        neuron = next((neuron for neuron in (*plan.neurons, *plan.path) if neuron.label == label), None)
        if neuron is None:
            raise FairpruneError("That is no neuron of this result. Choose one under “Neuron”.")

        def work(job: Job[Any]) -> list[tuple[str, str, float]]:
            selection, access = result.search.settings.selection(), self._base_access(caller, result)
            step = partial(exploring.telling_prompts, plan, neuron, selection, access, self._runtime(caller))
            return self._models.call(job, progress.SCORE_STEPS, step)

        return self._start(caller, "tell", result, work, neuron=label)

    def compare(
        self, caller: Caller, result: Result, prompts: Sequence[str], chat: bool | None
    ) -> Job[list[Generation]]:
        prompts = [prompt for prompt in prompts if prompt.strip()]
        if not prompts:
            raise FairpruneError("--prompt is empty. Type the start of a sentence there.")
        for prompt in prompts:
            admission.check_prompt(prompt)

        def work(job: Job[Any]) -> list[Generation]:
            access = self._base_access(caller, result)
            step = partial(exploring.generate, result.selected, prompts, chat, access, self._runtime(caller))
            return self._models.call(job, progress.COMPARE_STEPS, step)

        return self._start(caller, "compare", result, work, prompts=prompts, chat=chat)

    def save_plan(self, caller: Caller, result: Result) -> Job[HeldFile]:
        def work(job: Job[HeldFile]) -> HeldFile:
            held = HeldFile(self.disk.downloads, Plan.FILE_NAME)
            result.plan.save(held.path)
            return held

        return self._start(caller, "plan", result, work)

    def archive(self, caller: Caller, result: Result) -> Job[HeldFile]:
        def work(job: Job[HeldFile]) -> HeldFile:
            report, access = self._tested(job, caller, result), self._base_access(caller, result)
            held = HeldFile(self.disk.downloads, "pruned-model.zip")
            self._files.call(job, WRITE_STEPS, partial(exploring.archive, result.plan, report, held.path, access))
            return held

        return self._start(caller, "archive", result, work)

    def push(self, caller: Caller, result: Result, repo_id: str, public: bool, force: bool) -> Job[str]:
        def work(job: Job[str]) -> str:
            destination = Destination.checked(repo_id, self._access(caller.token), public)
            destination.require_free()
            report = self._tested(job, caller, result)
            if report.increased and not force:
                raise FairpruneError(
                    f"Bias was measured to have increased for {', '.join(report.increased)}, so nothing was "
                    "pushed. To push it all the same, tick --force."
                )
            access = self._base_access(caller, result)
            step = partial(exploring.publish, result.plan, report, destination, force, access)
            return self._files.call(job, {**WRITE_STEPS, **progress.PUSH_STEPS}, step)

        return self._start(caller, "push", result, work, repo_id=repo_id, public=public)

    def _start(
        self, caller: Caller, kind: Kind, result: Result, work: Callable[[Job[Value]], Value], **asked: object
    ) -> Job[Value]:
        return self.visitors.start(caller.visitor, Job(kind, result.search.settings, result.address(), asked), work)

    def _tested(self, job: Job[Any], caller: Caller, result: Result) -> Report:
        if report := result.report:
            return report
        if len(result.search.tested) >= admission.MAX_TESTED_SELECTIONS:
            raise FairpruneError(
                f"{admission.MAX_TESTED_SELECTIONS} selections of this result have been tested. Take one of them."
            )
        tested = Tested(result.selected, result.query, result.stop, self._measure(job, caller, result, True))
        return result.search.tested.setdefault(result.digest, tested).report

    def _measure(self, job: Job[Any], caller: Caller, result: Result, on_test: bool) -> Report:
        selection, access = result.search.settings.selection(), self._base_access(caller, result)
        step = partial(exploring.remeasure, result.plan, selection, on_test, access, self._runtime(caller))
        return self._models.call(job, progress.MEASURE_STEPS, step)

    def _access(self, token: str | None) -> Access:
        return Access(token=token or False, hub_cache=self.disk.models) if self.hosted else Access()

    def _admitted(self, caller: Caller, model: str, with_base: bool = False) -> Access:
        access = self._access(caller.token)
        admitted = admission.admit(model, access, self.hosted)
        if self.hosted and with_base and admitted.is_edited:
            admission.admit_base_of(model, admitted.revision, access)
        return access.changed(revision=admitted.revision)

    def _base_access(self, caller: Caller, result: Result) -> Access:
        """Access to the base is checked again: the visitor may have lost it, and the downloads are shared."""
        access, base, model = self._access(caller.token), result.selected.base, result.search.settings.model
        if self.hosted:
            admission.admit(base.repo_id or model, access, True, base.revision)
        return access if base.is_on_hub else access.changed(base=model)

    def _runtime(self, caller: Caller) -> Runtime:
        return Runtime(cache_dir=self.disk.caches / caller.visitor.cache_name if self.hosted else None)

    def _tidy(self) -> None:
        self.visitors.forget_idle()
        self.visitors.with_models_in_use(self.disk.tidy)

    def _tidy_after_model(self) -> None:
        self._tidy()
        self.disk.tidy_caches(self.visitors.cache_names)

    def _keep_tidy(self) -> None:
        while not self._closed.wait(TIDY_SECONDS):
            self._tidy()
