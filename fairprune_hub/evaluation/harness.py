"""lm-eval's tasks: their prompts and metrics, with our engine as the back end."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from fairprune_hub.engine.likelihoods import Likelihoods
from fairprune_hub.engine.text import Encoder, Request
from fairprune_hub.errors import FairpruneError, first_line
from fairprune_hub.inputs.formats import Row
from fairprune_hub.inputs.tables import quiet_datasets


@dataclass(frozen=True)
class Question:
    """One row of a task, and what lm-eval asks the model about it."""

    task: Any
    doc: Row
    asked: list[tuple[str, ...]]


def require_harness() -> None:
    if find_spec("lm_eval") is None:
        raise FairpruneError("Benchmarks need the optional extra `eval`. In a clone, run: pip install '.[eval]'")


def task_config(file: str | Path) -> dict[str, Any]:
    """Read straight from its file: indexing all of lm-eval's tasks takes many seconds."""
    import lm_eval
    from lm_eval.tasks._yaml_loader import load_yaml  # The public TaskManager loads a task only with its data.

    return load_yaml(Path(lm_eval.__file__).parent / "tasks" / file)


def named_task_configs(name: str) -> list[dict[str, Any]]:
    """A task, or all tasks of a group or tag."""
    from lm_eval.tasks import TaskManager

    with _quiet():
        index = TaskManager().task_index

    def leaves(task: str) -> list[dict[str, Any]]:
        if task not in index:
            raise FairpruneError(
                f"There is no benchmark {task!r}. Choose corpus, bbq, esbbq, crows_pairs, winogender, wikitext, "
                "hellaswag, arc, mmlu, or a likelihood task from `lm-eval ls tasks`."
            )
        entry = index[task]
        if entry.kind.name == "TASK":
            try:
                return [task_config(entry.yaml_path)]
            except ImportError as error:
                raise FairpruneError(
                    f"The benchmark {task} needs a package that is missing ({first_line(error)}). Install it."
                ) from error
        members = sorted(entry.tags) if entry.kind.name == "TAG" else entry.cfg["task"]
        if entry.kind.name == "PY_TASK" or not all(isinstance(member, str) for member in members):
            raise FairpruneError(f"The benchmark {task} is not a plain list of tasks. Name one of its tasks.")
        return [config for member in members for config in leaves(member)]

    configs = leaves(name)
    for config in configs:
        if config.get("output_type", "generate_until") == "generate_until":
            raise FairpruneError(f"{config['task']} is judged on generated text. Choose a likelihood task.")
    return configs


def questions(
    config: dict[str, Any], rows: Sequence[Row] | None, pick: Callable[[Sequence[Row]], Sequence[int]] | None = None
) -> list[Question]:
    """Without `rows` the task fetches its own data. `pick` chooses among its rows."""
    from lm_eval.api.task import ConfigurableTask

    config = {key: value for key, value in config.items() if key not in ("tag", "group", "task_list")}
    with _quiet(), quiet_datasets() as datasets:
        try:
            if rows is not None:
                split = config.get("test_split") or config["validation_split"]
                table = datasets.Dataset.from_list(list(rows))
                config |= {"custom_dataset": lambda **_: {split: table}, "test_split": split}
                config |= dict.fromkeys(("training_split", "validation_split", "fewshot_split", "fewshot_config"))
            task = ConfigurableTask(config=config)
            built_questions = []
            for doc in (task.task_docs.select(pick(task.task_docs)) if pick else task.task_docs).to_list():
                shots, reply = task.config.num_fewshot or 0, task.doc_to_prefix(doc)
                context = task.fewshot_context(doc, num_fewshot=shots, gen_prefix=reply)
                built = task.construct_requests(doc=doc, ctx=context)
                asked = [instance.args for instance in (built if isinstance(built, list) else [built])]
                built_questions.append(Question(task, doc, asked))
            # A row that the metrics cannot read must fail now, and not after the model has run.
            for question in built_questions:
                _results(question, [(-1.0, False)] * len(question.asked))
        except Exception as error:  # A task's own code runs here, on the user's rows.
            remedy = "Check its columns and values" if rows is not None else "Give a local copy with NAME=FILE"
            raise FairpruneError(
                f"The data for {config['task']} could not be used "
                f"({type(error).__name__}: {first_line(error)}). {remedy}."
            ) from error
    return built_questions


class Encoded:
    """Questions as requests, tokenized exactly as lm-eval's own back end does it."""

    def __init__(self, encoder: Encoder, asked: Sequence[Question]) -> None:
        self.questions = asked
        self.requests: list[Request] = []
        self._owners: list[int] = []
        self._processed: dict[bytes, list[dict[str, Any]]] = {}
        self.starts = np.cumsum([0, *(len(question.asked) for question in asked)])
        """Where each question's choices start among all choices."""
        choices = [choice for question in asked for choice in question.asked]
        for owner, requests in enumerate(_encode(encoder, choices)):
            self.requests += requests
            self._owners += [owner] * len(requests)

    def rows(self, metric: str, rows: Sequence[int], readings: Likelihoods) -> np.ndarray:
        key = readings.values.tobytes()
        if key not in self._processed:
            totals = np.bincount(self._owners, readings.values, minlength=self.starts[-1])
            greedy = np.bincount(self._owners, ~readings.greedy, minlength=self.starts[-1]) == 0
            answers = list(zip(totals.tolist(), greedy.tolist(), strict=True))
            spans = zip(self.questions, self.starts, self.starts[1:], strict=False)
            self._processed[key] = [_results(question, answers[a:b]) for question, a, b in spans]
        return np.fromiter((self._processed[key][row][metric] for row in rows), object, len(rows))

    def aggregate(self, metric: str, rows: np.ndarray) -> float:
        with _quiet():
            try:
                return float(self.questions[0].task.aggregation()[metric](rows.tolist()))
            except ZeroDivisionError:
                return float("nan")


def _results(question: Question, answers: list[tuple[float, bool]]) -> dict[str, Any]:
    rolling = question.task.OUTPUT_TYPE == "loglikelihood_rolling"
    return question.task.process_results(question.doc, [answers[0][0]] if rolling else answers)


def _encode(encoder: Encoder, choices: Sequence[tuple[str, ...]]) -> Iterator[list[Request]]:
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

    wholes = encoder.encode(["".join(choice) for choice in choices])
    contexts = encoder.encode([choice[0].rstrip() if len(choice) == 2 else "" for choice in choices])
    for choice, whole, context in zip(choices, wholes, contexts, strict=True):
        if len(choice) == 1:
            windows = get_rolling_token_windows(list(whole), encoder.start_token, encoder.max_length, 1)
            yield [Request(*map(tuple, make_disjoint_window(window))) for window in windows]
            continue
        target = whole[len(context) :]
        if not choice[0].strip():
            context, target = (encoder.start_token,), encoder.encode(["".join(choice)], special_tokens=False)[0]
            target = target[1:] if target[:1] == context else target
        if len(target) > encoder.max_length:
            raise FairpruneError("An answer is longer than the model's window. Choose another benchmark.")
        yield [Request(context[-(encoder.max_length + 1 - len(target)) :], target)]


@contextmanager
def _quiet() -> Iterator[None]:
    """lm-eval logs about custom data, and about the metrics that a resampled subset lacks."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            yield
    finally:
        logging.disable(previous)
