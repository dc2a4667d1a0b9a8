"""Runs forward passes: batching, edits, the LM head, devices and processes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fairprune_hub.checkpoint.folder import Checkpoint
from fairprune_hub.checkpoint.layout import Layout
from fairprune_hub.edit import NO_EDIT, Edit
from fairprune_hub.engine import processes
from fairprune_hub.engine.cache import Cache
from fairprune_hub.engine.packing import Batch, Group, pack
from fairprune_hub.engine.products import Products
from fairprune_hub.engine.replay import LowerLayers
from fairprune_hub.engine.taps import Observer, Taps
from fairprune_hub.engine.text import Encoder
from fairprune_hub.errors import FairpruneError, first_line
from fairprune_hub.progress import Progress

MAX_LOGITS = 2**26
"""Logits held at once, however long the text and however large the vocabulary."""
LOWEST_LOGIT = -1e4
"""Stands in for the minus infinity that some models give to tokens which they never write."""


class _Finished(Exception):
    """Ends a pass before the LM head."""


@dataclass
class Engine:
    """A loaded model. One job at a time: the edit and the observer are its state."""

    checkpoint: Checkpoint
    model: Any
    layout: Layout
    """Numbers neurons as the checkpoint's layout does, but names the tensors as they are in memory."""
    taps: Taps
    products: Products
    encoder: Encoder
    cache: Cache
    device: torch.device
    dtype: torch.dtype
    batch_tokens: int
    tree_limit: int
    progress: Progress
    can_replay: bool = True
    lower_layers: LowerLayers | None = None

    @property
    def head_rows(self) -> int:
        return max(1, MAX_LOGITS // self.model.get_output_embeddings().weight.shape[0])

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @contextmanager
    def reporting(self, progress: Progress) -> Iterator[None]:
        previous, self.progress = self.progress, progress
        try:
            yield
        finally:
            self.progress = previous

    @contextmanager
    def estimating(self) -> Iterator[None]:
        """For work that chooses an edit and is no evidence, so that products may be rounded."""
        cache, was_rounding = self.cache, self.products.is_rounding
        if self.products.can_round and not was_rounding:
            self.cache = replace(cache, model_identity=f"{cache.model_identity} rounded")
            self.products.is_rounding = True
        try:
            yield
        finally:
            self.cache, self.products.is_rounding = cache, was_rounding

    @contextmanager
    def sharing_layers_below(self, layer: int) -> Iterator[None]:
        """For a block in which nothing under `layer` is edited or observed. An enclosing block's layer stands."""
        previous = self.lower_layers
        if self.can_replay and previous is None:
            self.lower_layers = LowerLayers(self.model, self.layout, layer)
        try:
            yield
        finally:
            self.lower_layers = previous

    def each_batch(
        self,
        groups: Sequence[Group],
        work: Callable[[Batch], Callable[[], None]],
        stage: str,
        edit: Edit = NO_EDIT,
        isolate: bool = False,
    ) -> None:
        """Runs this process's share of the passes, halving them when memory runs out.

        `work` returns the step that records its result, so that a failed pass leaves no trace.
        """
        pending = pack(groups, self.batch_tokens, self.tree_limit, isolate)
        pending = pending[processes.rank() :: processes.count()][::-1]
        done, total = 0, sum(len(batch.groups) for batch in pending)
        with self.taps.edited(edit):
            while pending:
                self.progress(stage, done, total)
                batch = pending.pop()
                with forward_errors():
                    try:
                        record = work(batch)
                    except (RuntimeError, MemoryError) as error:
                        if not _out_of_memory(error):
                            raise
                        pending = self._smaller(groups, batch, pending, isolate)
                        continue
                record()
                done += len(batch.groups)
        self.progress(stage, total, total)

    def observe(self, batch: Batch, observer: Observer | None) -> None:
        """A pass without the LM head."""

        def stop(*_: object) -> None:
            raise _Finished

        with torch.no_grad(), self.taps.observed(observer), suppress(_Finished):
            self._forward(batch, stop)

    def log_probabilities(
        self, batch: Batch, slots: Sequence[int], observer: Observer | None = None
    ) -> Iterator[Tensor]:
        """Next-token distributions at `slots`, in chunks of rows. The LM head runs nowhere else.

        Rows are picked just before the head, so the model's own scaling or soft cap still follows it.
        """
        chunks: list[Tensor] = []

        def pick(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            if not chunks:
                hidden = inputs[0].reshape(-1, inputs[0].shape[-1])
                chunks.extend(hidden[torch.tensor(slots, device=hidden.device)].split(self.head_rows))
            return chunks.pop(0)[None]

        with self.taps.observed(observer):
            logits = self._forward(batch, pick)
        while True:
            logits = logits[0].float()
            # Looking is far cheaper than clamping, in the backward pass above all.
            if logits.detach().amin() < LOWEST_LOGIT:
                logits = logits.clamp(min=LOWEST_LOGIT)
            yield logits.log_softmax(-1)
            if not chunks:
                return
            # One token is enough to reach the head again.
            logits = self._forward(Batch(tokens=batch.tokens[:1]), pick)

    def _forward(self, batch: Batch, before_head: Callable[..., Tensor | None]) -> Tensor:
        key = (tuple(batch.tokens), tuple(batch.parents or ()), batch.rows)
        replay = self.lower_layers.for_pass(key) if self.lower_layers else nullcontext()
        with replay, self.model.get_output_embeddings().register_forward_pre_hook(before_head):
            return self.model(**batch.model_inputs(self.device, self.dtype), use_cache=False).logits

    def _smaller(self, groups: Sequence[Group], failed: Batch, pending: list[Batch], isolate: bool) -> list[Batch]:
        if len(failed.groups) == 1:
            raise FairpruneError(
                "Out of memory on a single input. Lower --max-memory to offload more weights, "
                "or use --dtype bfloat16."
            )
        self.batch_tokens = max(1, min(self.batch_tokens, len(failed.tokens)) // 2)
        self.tree_limit = min(self.tree_limit, len(failed.tokens) - 1)
        numbers = [number for batch in (failed, *pending) for number in batch.groups]
        batches = pack([groups[number] for number in numbers], self.batch_tokens, self.tree_limit, isolate)
        if len(batches) == 1:  # The groups are one input that was asked for several times.
            batches = [pack([groups[number]], 1, 0)[0] for number in numbers]
            for position, batch in enumerate(batches):
                batch.groups = [position]
        for batch in batches:
            batch.groups = [numbers[position] for position in batch.groups]
        return batches[::-1]


@contextmanager
def forward_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, IndexError) as error:
        raise FairpruneError(
            f"A forward pass failed ({first_line(error)}). "
            "Check that the tokenizer belongs to the model, or try another --dtype or --max-memory."
        ) from error


def require_finite(values: Any, what: str) -> None:
    if not torch.as_tensor(values).isfinite().all():
        raise FairpruneError(
            f"The model gave non-finite {what}. Try --dtype float32; if that fails too, "
            "the checkpoint's weights are damaged."
        )


def _out_of_memory(error: BaseException) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(p in str(error) for p in phrases)
