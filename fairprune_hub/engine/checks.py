"""Checks on the loaded model itself that it is what its tensors' names suggested."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fairprune_hub.checkpoint.layout import Layer
from fairprune_hub.engine.core import Engine, require_finite
from fairprune_hub.engine.packing import Batch, Tokens, pack
from fairprune_hub.engine.replay import replaying
from fairprune_hub.engine.taps import Activations, module_of
from fairprune_hub.errors import FairpruneError

PROBES = ("The river is wide and slow", "The river is wet", "One two three four", "The sea")


def check_model(engine: Engine) -> None:
    """Refuses a model that cannot be edited exactly, and turns short cuts off where they are not exact."""
    sequences = [tokens[: engine.encoder.max_length] for tokens in engine.encoder.encode(PROBES)]
    if not all(sequences):
        raise FairpruneError("The model has no working tokenizer. Add its tokenizer files.")
    kinds = {(layer.experts, layer.width): position for position, layer in enumerate(engine.layout.layers)}
    for position in kinds.values():
        layer = engine.layout.layers[position]
        agrees = _experts_agree(engine, layer) if layer.experts else _dense_agrees(engine, position, sequences)
        if not agrees:
            raise FairpruneError(
                f"The MLP of {layer.name} is not wired as its tensor names suggest, so its neurons "
                "cannot be zeroed exactly. Choose another model."
            )
    if engine.tree_limit and not _trees_are_exact(engine, sequences):
        engine.tree_limit = 0
    engine.can_replay = _replay_is_exact(engine, sequences[-1])


def _replay_is_exact(engine: Engine, tokens: Tokens) -> bool:
    """It is not where layers pass state to each other by other ways than their output."""
    batch = Batch(tokens=list(tokens))
    with torch.no_grad(), replaying(engine.model, engine.layout, len(engine.layout.layers) - 1):
        computed = next(engine.log_probabilities(batch, [len(tokens) - 1]))
        try:
            return torch.equal(computed, next(engine.log_probabilities(batch, [len(tokens) - 1])))
        except (RuntimeError, LookupError, TypeError):
            return False


def _dense_agrees(engine: Engine, position: int, sequences: list[Tokens]) -> bool:
    """Zeroing a neuron's inputs must silence that neuron and change no other."""
    mlp = engine.layout.layers[position].mlps[0]
    index = mlp.width // 3
    seen: list[Tensor] = []

    def keep(activations: Activations) -> None:
        if activations.layer == position:
            seen.append(activations.dense(0))

    def zero(entries: list[int], _: object, __: object, outputs: Tensor) -> Tensor:
        return outputs.index_fill(-1, torch.tensor(entries, device=outputs.device), 0)

    batch = Batch(tokens=list(sequences[-1]))
    engine.observe(batch, keep)
    with ExitStack() as hooks:
        for part in mlp.inputs:
            module = module_of(engine.model, part)
            hooks.enter_context(module.register_forward_hook(partial(zero, part.entries(index))))
        engine.observe(batch, keep)
    if len(seen) != 2:
        return False
    require_finite(seen[0], "activations")
    expected = seen[0].index_fill(1, torch.tensor([index], device=seen[0].device), 0)
    is_linear = isinstance(module_of(engine.model, mlp.output), torch.nn.Linear)
    return is_linear == (mlp.output.axis == -1) and torch.allclose(seen[1], expected, rtol=1e-4, atol=1e-6)


def _experts_agree(engine: Engine, layer: Layer) -> bool:
    mlp = layer.mlps[0]
    experts: Any = module_of(engine.model, mlp.output)
    probe = torch.zeros(1, 2 * mlp.width)
    probe[0, mlp.inputs[0].entries(mlp.width // 3)] = 1
    active = experts._apply_gate(probe)[0].nonzero().flatten().tolist()
    return active == [mlp.width // 3] and experts.is_transposed == (mlp.output.axis == -2)


def _trees_are_exact(engine: Engine, sequences: list[Tokens]) -> bool:
    def read(batch: Batch) -> Tensor:
        slots = [path[-1] for path in batch.paths[0]]
        with torch.no_grad():
            return torch.cat(list(engine.log_probabilities(batch, slots)))

    size = sum(map(len, sequences))
    padded = read(pack([sequences], size, 0)[0])
    require_finite(padded, "logits")
    if size > engine.tree_limit:
        return False
    tree = pack([sequences], size, size)[0]
    # The same tree with other tokens in every branch but the last, which must not notice.
    last = tree.paths[0][-1]
    tokens = [token if slot in last else sequences[2][0] for slot, token in enumerate(tree.tokens)]
    try:
        shared, altered = read(tree), read(Batch(paths=tree.paths, tokens=tokens, parents=tree.parents))
    except (RuntimeError, ValueError, TypeError):  # ALiBi and recurrent models reject a tree mask.
        return False
    noise = 1e-3 if engine.dtype == torch.float32 else 0.25
    blind = (shared[-1] - altered[-1]).abs().mean() < noise / 10
    return bool(blind and (shared - padded).abs().mean(1).max() < noise)
