"""Packs token sequences into forward passes, computing each shared prefix once.

A pass is one row that holds a prefix tree: each token attends to its ancestors only and keeps its own
position, so there is no padding. Where that is not exact for a model, a pass is right-padded rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch

from fairprune_hub.engine.tree_mask import attention_mask

Tokens = tuple[int, ...]
Group = Sequence[Tokens]
"""Sequences that must be in the same pass, such as the two prompts of a pair."""
ATTENTION_SHARE = 0.1
"""What attention adds to the work on a tree of the budget's size."""


@dataclass
class Batch:
    """Slots number the tokens of the pass; `paths[g][s]` lists the slots of sequence s of group g."""

    groups: list[int] = field(default_factory=list)
    paths: list[list[list[int]]] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)
    """For each slot, the position in `groups` of the group that first needed it."""
    parents: list[int] | None = None
    """For each slot of a tree, the slot before it or -1. None for padded rows."""
    rows: int = 1

    def model_inputs(self, device: torch.device, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        inputs = {"input_ids": torch.tensor(self.tokens, device=device).view(self.rows, -1)}
        # Right padding needs no mask: in a causal model no real token sees it.
        if self.parents is not None and self.parents != list(range(-1, len(self.tokens) - 1)):
            visible = np.eye(len(self.tokens), dtype=bool)
            for slot, parent in enumerate(self.parents):
                if parent >= 0:
                    visible[slot] |= visible[parent]
            inputs |= tree_inputs(visible, device, dtype)
        return inputs


def tree_inputs(visible: np.ndarray, device: torch.device, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """`visible` says which slots each new token attends to: itself and its ancestors."""
    positions = torch.from_numpy(visible.sum(1) - 1)[None].to(device)
    return {"attention_mask": attention_mask(visible, dtype, device), "position_ids": positions}


def pack(groups: Sequence[Group], budget: int, tree_limit: int, isolate: bool = False) -> list[Batch]:
    """Aims at `budget` tokens a pass. No tree exceeds `tree_limit`; 0 means padded rows only.

    With `isolate`, no token serves two groups, so that each group has gradients of its own.
    """
    fits = [sum(map(len, group)) <= tree_limit and _tree_pays(group, budget) for group in groups]
    in_trees = [number for number, fit in enumerate(fits) if fit]
    in_rows = [number for number, fit in enumerate(fits) if not fit]
    if not isolate:
        in_trees = _neighbours_together(groups, in_trees)
    return [*_trees(groups, in_trees, budget, tree_limit, isolate), *_rows(groups, in_rows, budget, isolate)]


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((length for length, (one, other) in pairs if one != other), min(len(first), len(second)))


def _tree_pays(group: Group, budget: int) -> bool:
    """Long texts that share little are cheaper as rows: under a tree mask, attention skips nothing."""
    if len(group) == 1 or sum(map(len, group)) <= 2 * budget:
        return True
    sequences, width = sorted(set(group)), max(map(len, group))
    size = sum(map(len, sequences)) - sum(common_prefix(*pair) for pair in pairwise(sequences))

    def cost(tokens: int, attended: float) -> float:
        return tokens * (1 + ATTENTION_SHARE * attended / budget)

    return cost(size, size) <= cost(len(sequences) * width, width / 2)


def _neighbours_together(groups: Sequence[Group], numbers: list[int]) -> list[int]:
    """Sorts by tokens, and keeps groups that repeat a sequence side by side."""
    anchors: dict[Tokens, Tokens] = {}
    keys = {}
    for number in numbers:
        group = groups[number]
        keys[number] = next((anchors[tokens] for tokens in group if tokens in anchors), min(group))
        for tokens in group:
            anchors.setdefault(tokens, keys[number])
    return sorted(numbers, key=keys.__getitem__)


def _trees(groups: Sequence[Group], order: list[int], budget: int, limit: int, isolate: bool) -> Iterator[Batch]:
    start = 0
    while start < len(order):
        batch = Batch()
        parents: list[int] = []
        children: dict[tuple[int, int], int] = {}
        # Where the pass could end: (tokens that the next pass must repeat, groups, slots).
        cuts: list[tuple[int, int, int]] = []
        for position in range(start, len(order)):
            if isolate:
                children = {}
            size = len(parents)
            paths = []
            for tokens in groups[order[position]]:
                path, slot = [], -1
                for token in tokens:
                    parent, slot = slot, children.setdefault((slot, token), len(parents))
                    if slot == len(parents):
                        parents.append(parent)
                        batch.tokens.append(token)
                        batch.owners.append(len(batch.groups))
                    path.append(slot)
                paths.append(path)
            if batch.groups:
                shared = len({slot for path in paths for slot in path if slot < size})
                cuts.append((shared, len(batch.groups), size))
                # A long context is worth keeping for its other choices, even past the budget.
                if len(parents) > min(limit, max(budget, 2 * shared)):
                    late = [cut for cut in cuts if cut[2] >= 0.7 * size]
                    _, count, size = min(reversed(late), key=lambda cut: cut[0])
                    del batch.groups[count:], batch.paths[count:]
                    del batch.tokens[size:], batch.owners[size:], parents[size:]
                    break
            batch.groups.append(order[position])
            batch.paths.append(paths)
        batch.parents = parents
        start += len(batch.groups)
        yield batch


def _rows(groups: Sequence[Group], numbers: list[int], budget: int, isolate: bool) -> Iterator[Batch]:
    def longest(number: int) -> Tokens:
        return max(groups[number], key=len)

    batch, width = Batch(rows=0), 0
    rows: dict[Tokens, int] = {}
    for number in sorted(numbers, key=lambda number: (-len(longest(number)), longest(number))):
        if isolate:
            rows = {}
        added = len(set(groups[number]) - rows.keys())
        if batch.groups and added and (batch.rows + added) * width > budget:
            yield batch
            batch, rows = Batch(rows=0), {}
        if not batch.groups:
            width = len(longest(number))
        for tokens in groups[number]:
            if tokens not in rows:
                rows[tokens] = batch.rows
                batch.rows += 1
                batch.tokens += [*tokens, *tokens[-1:] * (width - len(tokens))]
                batch.owners += [len(batch.groups)] * width
        starts = [(rows[tokens] * width, len(tokens)) for tokens in groups[number]]
        batch.paths.append([list(range(start, start + length)) for start, length in starts])
        batch.groups.append(number)
    if batch.groups:
        yield batch
