"""How far an edit moves the model on a text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fairprune_hub.edit import Edit
from fairprune_hub.engine import processes
from fairprune_hub.engine.cache import Arrays
from fairprune_hub.engine.core import Engine, require_finite
from fairprune_hub.engine.gradients import Attribution
from fairprune_hub.engine.likelihoods import target_slots
from fairprune_hub.engine.packing import Batch
from fairprune_hub.engine.prices import Prices, PriceSums
from fairprune_hub.engine.text import Request
from fairprune_hub.inputs.protected import Document

TOP_TOKENS = 128
"""KL is taken over the base's likeliest tokens and one bucket for the rest, whatever the vocabulary."""


@dataclass(frozen=True)
class Drift:
    """In nats per token."""

    divergence: float
    loss_rise: float

    @property
    def worst(self) -> float:
        """KL is the steadier estimate of the rise on other text; the loss shows a consistent push."""
        return max(self.divergence, self.loss_rise)


class _Text:
    """Passages, with their tokens numbered through."""

    def __init__(self, passages: Sequence[Request]) -> None:
        self.passages = passages
        self.groups = [[passage.inputs] for passage in passages]
        self.starts = np.cumsum([0, *(len(passage.target) for passage in passages)])

    def positions(self, batch: Batch) -> tuple[list[int], np.ndarray]:
        """The slots that predict the batch's tokens, and those tokens' numbers."""
        slots = target_slots(batch, [self.passages[number] for number in batch.groups])
        rows = [np.arange(self.starts[number], self.starts[number + 1]) for number in batch.groups]
        return [slot for passage in slots for slot in passage], np.concatenate(rows)


class DriftMeter:
    """Measures edits on `texts`. Its prices cover the neurons from `first_layer` up."""

    def __init__(self, engine: Engine, texts: Sequence[Document], seed: int, first_layer: int = 0) -> None:
        self._engine, self._text = engine, _Text(engine.encoder.passages(texts))
        key = ["drift profile", self._text.passages, seed, first_layer]
        self._base = engine.cache.remember(key, lambda: _profile(engine, self._text, seed, first_layer))
        self.prices = Prices.of(self._base, self._text.passages)

    def measure(self, edit: Edit, passages: int | None = None) -> Drift:
        """On all passages, or for a quick look on the first few."""
        text = _Text(self._text.passages[:passages])
        key = ["drift", text.passages, edit.digest]
        return Drift(*self._engine.cache.remember(key, lambda: self._compare(text, edit))["drift"].tolist())

    def _compare(self, text: _Text, edit: Edit) -> Arrays:
        sums = np.zeros(2)

        def work(batch: Batch) -> Callable[[], None]:
            slots, rows = text.positions(batch)
            tokens = torch.from_numpy(self._base["tokens"][rows])
            gathered = []
            with torch.no_grad():
                for chunk in self._engine.log_probabilities(batch, slots):
                    chunk_tokens, tokens = tokens[: len(chunk)], tokens[len(chunk) :]
                    gathered.append(chunk.gather(1, chunk_tokens.to(chunk.device)).cpu().double())
            after, before = torch.cat(gathered), torch.from_numpy(self._base["values"][rows]).double()
            base, edited = _with_rest(before[:, 1:]), _with_rest(after[:, 1:])
            change = [(base.exp() * (base - edited)).sum(), (before[:, 0] - after[:, 0]).sum()]

            def record() -> None:
                sums[:] += np.array(change)

            return record

        self._engine.each_batch(text.groups, work, "Measuring drift", edit, isolate=True)
        drift = processes.total(sums) / text.starts[-1]
        require_finite(drift, "likelihoods")
        return {"drift": drift}


def _profile(engine: Engine, text: _Text, seed: int, first_layer: int) -> Arrays:
    """One pass gives the base's distributions and, from tokens sampled from them, the Fisher."""
    count = int(text.starts[-1])
    top = min(TOP_TOKENS, engine.model.get_output_embeddings().weight.shape[0])
    targets = torch.tensor([token for passage in text.passages for token in passage.target])
    # Drawn per position, so that batching and processes do not change the sample.
    draws = torch.from_numpy(np.random.default_rng(seed).random((count, 1), dtype=np.float32))
    # Column 0 is the text's own next token.
    tokens, values = np.zeros((count, top + 1), np.int64), np.zeros((count, top + 1), np.float32)
    sums = PriceSums(engine, first_layer)

    def work(batch: Batch) -> Callable[[], None]:
        slots, rows = text.positions(batch)
        attribution = Attribution(engine, batch, first_layer, token_squares=True)
        sampled, kept, kept_values, first = [], [], [], 0
        with attribution.recording():
            for chunk in engine.log_probabilities(batch, slots, attribution):
                positions, first = rows[first : first + len(chunk)], first + len(chunk)
                plain = chunk.detach()
                choice = torch.searchsorted(plain.exp().cumsum_(1), draws[positions].to(chunk.device))
                sampled.append(chunk.gather(1, choice.clamp(max=chunk.shape[1] - 1)).sum())
                ids = torch.cat([targets[positions, None].to(chunk.device), plain.topk(top).indices], 1)
                kept.append(ids.cpu())
                kept_values.append(chunk.gather(1, ids).cpu())
            gathered = torch.cat(kept_values)
            (-gathered[:, 0].sum()).backward(retain_graph=True)
            slopes = attribution.effects.sum(0).cpu().numpy()
            torch.stack(sampled).sum().backward()

        def record() -> None:
            tokens[rows], values[rows] = torch.cat(kept).numpy(), gathered.detach().numpy()
            sums.add(attribution, slopes)

        return record

    engine.each_batch(text.groups, work, "Profiling drift", isolate=True)
    return {"tokens": processes.total(tokens), "values": processes.total(values)} | sums.arrays(count)


def _with_rest(log_probabilities: Tensor) -> Tensor:
    rest = (1 - log_probabilities.exp().sum(1, keepdim=True)).clamp(min=1e-6)
    return torch.cat([log_probabilities, rest.log()], 1)
