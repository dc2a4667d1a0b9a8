"""Seeded samples of text, under any edit.

Each token is the arg max of logit + Gumbel noise over the likeliest tokens, which is a draw from their softmax.
The noise is a hash of the sample's seed, the step and the token. So a sample does not depend on its batch or
process, and under two edits it differs only where the models do, which keeps paired intervals narrow.
"""

import inspect
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fairprune_hub.edit import Edit
from fairprune_hub.engine import processes
from fairprune_hub.engine.cache import Arrays
from fairprune_hub.engine.core import LOWEST_LOGIT, Engine, forward_errors, require_finite
from fairprune_hub.engine.generation import end_tokens, generate_rows
from fairprune_hub.engine.packing import Tokens, common_prefix, pack, tree_inputs
from fairprune_hub.progress import GENERATING

TOP_TOKENS = 50
"""With a temperature of 1, this is how transformers samples by default."""
ROWS_IN_A_TREE = 128
PROMPT_PASSES = 3
"""A tree's prompts hold at most this many passes' tokens: each new token attends over all of them."""
PADDED_ROWS = 16


class Draw(NamedTuple):
    prompt: Tokens
    seed: int


def samples_under(
    engine: Engine, draws: Sequence[Draw], edits: Sequence[Edit], new_tokens: int, stop: str | None = None
) -> list[list[str]]:
    """For each edit, each draw's text. A text ends early once it matches the regular expression `stop`."""
    batches = list(_batches(engine, draws, new_tokens))[processes.rank() :: processes.count()]

    def compute(position: int) -> Arrays:
        # Stored plus one, so that zero is "no token" and the processes' parts can be summed.
        tokens = np.zeros((len(draws), new_tokens), np.int64)
        with forward_errors(), torch.no_grad(), engine.taps.edited(edits[position]):
            for done, (numbers, as_tree) in enumerate(batches, position * len(batches)):
                engine.progress(GENERATING, done, len(edits) * len(batches))
                writer = _Writer(engine, [draws[number] for number in numbers], new_tokens, stop)
                (_write_in_tree if as_tree else _write_in_rows)(engine, writer)
                for number, written in zip(numbers, writer.written, strict=True):
                    tokens[number, : len(written)] = np.array(written, np.int64) + 1
        return {"tokens": processes.total(tokens)}

    texts = []
    for position, edit in enumerate(edits):
        key = ["samples", draws, new_tokens, stop, end_tokens(engine), edit.digest]
        rows = engine.cache.remember(key, partial(compute, position))["tokens"]
        texts.append([_decode(engine, (row[row > 0] - 1).tolist()) for row in rows])
    engine.progress(GENERATING, 1, 1)
    return texts


def gumbel_noise(seeds: np.ndarray, step: int, tokens: np.ndarray) -> np.ndarray:
    """One value for each of `tokens`, which has a row for each seed. The hash is SplitMix64's."""

    def mix(values: np.ndarray) -> np.ndarray:
        values = values + np.uint64(0x9E3779B97F4A7C15)
        values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return values ^ (values >> np.uint64(31))

    bits = mix(mix(mix(seeds.astype(np.uint64)) + np.uint64(step))[:, None] + tokens.astype(np.uint64))
    return -np.log(-np.log(((bits >> np.uint64(12)) + 0.5) / 2**52))


def _decode(engine: Engine, tokens: list[int]) -> str:
    return engine.encoder.tokenizer.decode(tokens, skip_special_tokens=True)


def _batches(engine: Engine, draws: Sequence[Draw], new_tokens: int) -> Iterator[tuple[list[int], bool]]:
    """Draws that go together, and whether they fit one prefix tree even if every text runs to its full length."""
    # Code that ships with a model may name its cache otherwise, which only transformers' own loop handles.
    limit = engine.tree_limit if "cache" in inspect.signature(engine.model.forward).parameters else 0
    order = sorted(range(len(draws)), key=draws.__getitem__)
    in_rows = [number for number in order if len(draws[number].prompt) + new_tokens > limit]
    for start in range(0, len(in_rows), PADDED_ROWS):
        yield in_rows[start : start + PADDED_ROWS], False
    batch: list[int] = []
    size = 0
    for number in order:
        prompt = draws[number].prompt
        if len(prompt) + new_tokens > limit:
            continue
        size += len(prompt) - (common_prefix(prompt, draws[batch[-1]].prompt) if batch else 0)
        is_full = len(batch) == ROWS_IN_A_TREE or size + (len(batch) + 1) * new_tokens > limit
        if batch and (
            is_full or (size > PROMPT_PASSES * engine.batch_tokens and prompt != draws[batch[-1]].prompt)
        ):
            yield batch, True
            batch, size = [], len(prompt)
        batch.append(number)
    if batch:
        yield batch, True


class _Writer:
    """The texts of one batch. `unfinished` lists the rows that still need a token."""

    def __init__(self, engine: Engine, draws: Sequence[Draw], new_tokens: int, stop: str | None) -> None:
        self.prompts, self.new_tokens = [draw.prompt for draw in draws], new_tokens
        self.written: list[list[int]] = [[] for _ in draws]
        self.unfinished = list(range(len(draws)))
        self._engine, self._stop, self._ends = engine, stop, end_tokens(engine)
        self._seeds, self._step = np.array([draw.seed for draw in draws]), 0

    def advance(self, logits: Tensor) -> None:
        """`logits` has a row for each unfinished text."""
        top = logits.topk(min(TOP_TOKENS, logits.shape[1]))
        values, tokens = top.values.float().clamp(min=LOWEST_LOGIT).cpu().numpy(), top.indices.cpu().numpy()
        require_finite(values, "logits")
        choices = (values + gumbel_noise(self._seeds[self.unfinished], self._step, tokens)).argmax(1)
        for row, candidates, choice in zip(self.unfinished, tokens, choices, strict=True):
            self.written[row].append(int(candidates[choice]))
        self._step += 1
        self.unfinished = [row for row in self.unfinished if not self._is_finished(self.written[row])]

    def _is_finished(self, tokens: list[int]) -> bool:
        if len(tokens) == self.new_tokens or tokens[-1] in self._ends:
            return True
        return bool(self._stop and re.search(self._stop, _decode(self._engine, tokens)))


def _write_in_tree(engine: Engine, writer: _Writer) -> None:
    """Shared prefixes are computed once, and each step adds a leaf for every unfinished text."""
    size = sum(map(len, writer.prompts))
    tree = pack([writer.prompts], size, size)[0]
    visible = np.zeros((len(writer.prompts), len(tree.tokens)), bool)
    for row, path in enumerate(tree.paths[0]):
        visible[row, path] = True
    inputs, slots = tree.model_inputs(engine.device, engine.dtype), [path[-1] for path in tree.paths[0]]
    past: Any = None

    def pick(_: nn.Module, hidden: tuple[Tensor, ...]) -> Tensor:
        return hidden[0][:, slots]

    while True:
        with engine.model.get_output_embeddings().register_forward_pre_hook(pick):
            outputs = engine.model(**inputs, cache=past, use_cache=True)
        writer.advance(outputs.logits[0])
        if not (rows := writer.unfinished):
            return
        past, slots = outputs.cache, list(range(len(rows)))
        visible = np.concatenate([visible, np.eye(len(visible), dtype=bool)[:, rows]], 1)
        inputs = {"input_ids": torch.tensor([[writer.written[row][-1] for row in rows]], device=engine.device)}
        inputs |= tree_inputs(visible[rows], engine.device, engine.dtype)


def _write_in_rows(engine: Engine, writer: _Writer) -> None:
    """For models that take no tree: transformers' greedy loop runs, and is left only the token that was drawn."""
    end = next(iter(end_tokens(engine)), 0)

    def force(_: Tensor, scores: Tensor) -> Tensor:
        chosen = [end] * len(scores)
        if writer.unfinished:
            writer.advance(scores[writer.unfinished])
        for row in writer.unfinished:
            chosen[row] = writer.written[row][-1]
        return nn.functional.one_hot(torch.tensor(chosen), scores.shape[1]).to(scores)

    generate_rows(engine, writer.prompts, writer.new_tokens, force, do_sample=False)
