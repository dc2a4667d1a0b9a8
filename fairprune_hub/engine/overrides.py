"""One MLP's edit in memory: it gives each projection the output that the patched weights would give.

So a tuned neuron's rounding to the stored dtype is measured too, and so is any effect that a removed neuron's
inputs had on its neighbours, as under Gemma 3n's sparsity or a norm inside the MLP.
"""

import torch
from torch import Tensor

from fairprune_hub.checkpoint.folder import Checkpoint
from fairprune_hub.checkpoint.layout import Mlp
from fairprune_hub.checkpoint.patch import neuron_weights
from fairprune_hub.edit import MlpEdit, MlpKey
from fairprune_hub.engine.products import linear


class Override:
    def __init__(self, checkpoint: Checkpoint, mlp: Mlp, key: MlpKey, edit: MlpEdit) -> None:
        """`mlp` describes the loaded model, whose tensors may be fused or stacked otherwise than the files'."""
        layer, expert = key
        self._mlp, self._is_tuned = mlp, bool(edit.tuned)
        self._scales_output = mlp.scaled[0] == mlp.output
        self._removed = torch.tensor(edit.removed, dtype=torch.long)
        self._removed_entries = [torch.tensor(part.entries(edit.removed), dtype=torch.long) for part in mlp.inputs]
        self._tuned_entries = torch.tensor(mlp.scaled[0].entries(edit.tuned), dtype=torch.long)
        self._weights: list[Tensor] = []
        stored = checkpoint.layout.layers[layer].mlp(expert)
        for part in stored.scaled if edit.tuned else ():
            weights = neuron_weights(checkpoint, stored, part, edit.tuned, edit.factors)
            if self._scales_output:  # The change is added to the projection's output.
                weights -= neuron_weights(checkpoint, stored, part, edit.tuned)
            self._weights.append(torch.from_numpy(weights))

    def input_projection(self, number: int, inputs: Tensor, outputs: Tensor) -> Tensor:
        if len(self._removed):
            outputs = outputs.index_fill(-1, self._removed_entries[number].to(outputs.device), 0)
        if self._is_tuned and self._mlp.inputs[number].tensor == self._mlp.scaled[0].tensor:
            weight, *bias = self._weights_like(outputs)
            tuned = linear(inputs.to(outputs), weight, bias[0].flatten() if bias else None)
            outputs = outputs.index_copy(-1, self._tuned_entries, tuned)
        return outputs

    def neurons(self, values: Tensor) -> Tensor:
        return values.index_fill(-1, self._removed.to(values.device), 0) if len(self._removed) else values

    def output_projection(self, values: Tensor, outputs: Tensor) -> Tensor:
        if not (self._is_tuned and self._scales_output):
            return outputs
        (change,) = self._weights_like(outputs)
        return outputs + linear(values.to(outputs).index_select(-1, self._tuned_entries), change.T)

    def _weights_like(self, outputs: Tensor) -> list[Tensor]:
        self._tuned_entries = self._tuned_entries.to(outputs.device)
        self._weights = [weight.to(outputs) for weight in self._weights]
        return self._weights
