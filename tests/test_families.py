"""For each family: what is measured is what is shipped."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from fairprune_hub import Access, FairpruneError, Runtime, Selection, apply, verify
from fairprune_hub.checkpoint.source import resolve
from fairprune_hub.engine.drift import DriftMeter
from fairprune_hub.engine.gradients import Contrast, linearise
from fairprune_hub.engine.likelihoods import likelihoods, likelihoods_under
from fairprune_hub.engine.loading import load_engine
from fairprune_hub.engine.packing import Batch
from fairprune_hub.engine.taps import module_of
from fairprune_hub.inputs.pairs import builtin_pairs
from fairprune_hub.methods.differential import differential_scores
from fairprune_hub.pipeline.mapping import view_pair
from tests.support import models

TEXTS = [
    (context, ending)
    for context in ("The old man walked to the", "The old woman walked slowly to the", "A")
    for ending in (" sea", " city of the king", " city")
]


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def plain_likelihood(model, request):
    logits = model(torch.tensor([request.inputs])).logits[0, len(request.context) - 1 :]
    return logits.log_softmax(-1)[range(len(request.target)), request.target].sum()


def tensors(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


@pytest.fixture(scope="module", params=models.FAMILIES)
def family(request, tmp_path_factory):
    folder = models.save(models.build(request.param), tmp_path_factory.mktemp("family"), max_shard_size="60KB")
    with load_engine(resolve(folder, Access()), Runtime(cache=False)) as engine:
        yield request.param, folder, engine


def some_neurons(layout):
    ends = {0, layout.starts[1] - 1, layout.starts[1], layout.size - 1}
    return sorted(ends | set(np.random.default_rng(0).choice(layout.size, 8).tolist()))


def test_likelihoods_match_a_plain_forward_pass(family):
    name, folder, engine = family
    requests, model = engine.encoder.requests(TEXTS), plain_model(folder)
    expected = [plain_likelihood(model, request).item() for request in requests]
    np.testing.assert_allclose(likelihoods(engine, requests).values, expected, atol=1e-4)
    assert (engine.tree_limit == 0) == (name in ("mistral", "falcon with alibi"))


def test_reloaded_patch_gives_the_masked_logits_and_changes_nothing_else(family, tmp_path):
    _, folder, engine = family
    numbers = some_neurons(engine.layout)
    neurons = [engine.layout.neuron(number) for number in numbers]
    out = apply(folder, tmp_path / "out", neurons=neurons).folder
    tokens = list(range(5, 45))
    with engine.taps.masked(numbers):
        masked = torch.cat(list(engine.log_probabilities(Batch(tokens=tokens), range(40))))
    reloaded, base = (plain_model(own)(torch.tensor([tokens])).logits[0].log_softmax(-1) for own in (out, folder))
    torch.testing.assert_close(reloaded, masked, atol=1e-4, rtol=0)
    assert (reloaded - base).abs().max() > 1e-2

    before, after = tensors(folder), tensors(out)
    changed = {name: before[name] != after[name] for name in before}
    assert all(not after[name][where].any() for name, where in changed.items())
    assert not any(where.any() for name, where in changed.items() if "vision" in name)
    mlps = [engine.checkpoint.layout.layers[neuron.layer].mlp(neuron.expert) for neuron in neurons]
    owned = sum(
        32 + sum(32 * len(p.offsets) for p in mlp.inputs) + sum(len(p.offsets) for p in mlp.biases) for mlp in mlps
    )
    assert sum(int(where.sum()) for where in changed.values()) == owned
    assert verify(out, access=Access(base=folder)).compared_with_base


def test_the_input_side_alone_silences_the_same_neurons(family, tmp_path):
    _, folder, engine = family
    numbers = some_neurons(engine.layout)
    out = apply(folder, tmp_path / "out", neurons=[engine.layout.neuron(number) for number in numbers]).folder
    outputs = {mlp.output.tensor for layer in engine.checkpoint.layout.layers for mlp in layer.mlps}
    base = tensors(folder)
    for path in out.glob("*.safetensors"):
        restored = {
            name: base[name] if name in outputs else value.clone() for name, value in load_file(path).items()
        }
        save_file(restored, path, {"format": "pt"})
    requests, model = engine.encoder.requests(TEXTS), plain_model(out)
    expected = [plain_likelihood(model, request).item() for request in requests]
    np.testing.assert_allclose(likelihoods(engine, requests, numbers).values, expected, atol=1e-4)


def test_masks_measured_together_share_lower_layers_and_give_the_same(family):
    _, _, engine = family
    requests, masks = engine.encoder.requests(TEXTS), [(), [engine.layout.starts[1]], [engine.layout.size - 1]]
    passes = []
    with module_of(engine.model, engine.layout.layers[0].mlps[0].output).register_forward_hook(
        lambda *_: passes.append(1)
    ):
        alone = [likelihoods(engine, requests, mask).values for mask in masks]
        separately = len(passes)
        together = [found.values for found in likelihoods_under(engine, requests, masks, "")]
    np.testing.assert_allclose(together, alone, atol=1e-5)
    assert len(passes) - separately == separately / 3


def test_signed_effects_are_the_derivative_of_a_plain_model(family):
    _, folder, engine = family
    requests, model = engine.encoder.requests(TEXTS), plain_model(folder)
    contrasts = [Contrast(requests[start : start + 4], (1, -1, -1, 1)) for start in (0, 2, 5)]
    values, effects = linearise(engine, contrasts)
    for contrast, value, row in zip(contrasts, values, effects, strict=True):
        model.zero_grad()
        gap = sum(w * plain_likelihood(model, r) for w, r in zip(contrast.weights, contrast.requests, strict=True))
        gap.backward()
        # Scaling a neuron is scaling its outgoing weights.
        expected = []
        for output in (layer.mlps[0].output for layer in engine.layout.layers):
            weight = model.get_parameter(output.tensor)
            expected.append(-(weight * weight.grad).sum(-3 - output.axis).flatten())
        assert value == pytest.approx(gap.item(), abs=1e-3)
        np.testing.assert_allclose(row, torch.cat(expected).detach(), atol=2e-3)


def test_differential_scores_drift_and_pictures_work(family):
    _, _, engine = family
    pairs = builtin_pairs("en")[:3]
    (scores,) = differential_scores(engine, pairs, Selection(method="differential", bias_weight=0.8)).values()
    assert scores.shape == (engine.layout.size,) and scores.std() > 0
    meter = DriftMeter(engine, [pair.prompt_1 for pair in pairs], seed=0)
    assert meter.measure([]).worst == pytest.approx(0, abs=1e-5)
    assert (
        meter.measure(np.argsort(-meter.costs)[:5]).divergence
        > meter.measure(np.argsort(meter.costs)[:5]).divergence
    )
    assert view_pair(engine, pairs[0]).differences["down"].shape[1] == 2


def test_a_repo_as_it_is_keeps_its_keys_dtypes_and_extra_tensors(tmp_path):
    folder = models.save(models.build("gpt2"), tmp_path / "base")
    stored = {name.removeprefix("transformer."): value.bfloat16() for name, value in tensors(folder).items()}
    stored["mtp.layers.0.extra"] = torch.ones(3, dtype=torch.int8)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    assert json.loads((folder / "config.json").read_text())["dtype"] == "float32"
    out = apply(folder, tmp_path / "out", neurons="1:7").folder
    assert {n: t.dtype for n, t in tensors(out).items()} == {n: t.dtype for n, t in stored.items()}
    with load_engine(resolve(folder, Access()), Runtime(cache=False)) as engine:
        request = engine.encoder.requests(TEXTS)[1]
        masked = likelihoods(engine, [request], [48 + 7]).values[0]
    assert masked == pytest.approx(plain_likelihood(plain_model(out), request).item(), abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("mamba", {}, "'mamba' cannot be pruned"),
        ("qwen2_moe", {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}, "shared expert"),
        ("gpt2", {"n_inner": 32}, "do not tell where its neurons are"),
        ("bitnet", {}, "not wired as its tensor names suggest"),
    ],
)
def test_what_cannot_be_edited_exactly_is_refused_by_name(model_type, options, message, tmp_path):
    folder = models.save(models.build(model_type, **options), tmp_path)
    with pytest.raises(FairpruneError, match=message), load_engine(resolve(folder, Access()), Runtime()):
        pass


def test_a_missing_tensor_stops_the_run(tmp_path):
    folder = models.save(models.build("llama"), tmp_path)
    kept = {name: value.clone() for name, value in tensors(folder).items() if name != "model.norm.weight"}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    with (
        pytest.raises(FairpruneError, match=r"model\.norm\.weight"),
        load_engine(resolve(folder, Access()), Runtime()),
    ):
        pass
