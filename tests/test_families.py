"""For each family: what is measured is what is shipped."""

import itertools
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from fairprune_hub import Access, FairpruneError, Runtime, Selection, apply, verify
from fairprune_hub.checkpoint import floats
from fairprune_hub.checkpoint.skeleton import module_of
from fairprune_hub.checkpoint.source import resolve
from fairprune_hub.edit import NO_EDIT, Address, Edit
from fairprune_hub.engine.checks import check_model
from fairprune_hub.engine.drift import DriftMeter
from fairprune_hub.engine.generation import generate
from fairprune_hub.engine.gradients import Contrast, linearise
from fairprune_hub.engine.likelihoods import likelihoods, likelihoods_under
from fairprune_hub.engine.loading import load_engine
from fairprune_hub.inputs.neutral import neutral_text
from fairprune_hub.inputs.pairs import builtin_pairs
from fairprune_hub.methods.differential import differential_scores
from fairprune_hub.methods.signed.settings import TUNED
from fairprune_hub.methods.signed.validation import Validation
from fairprune_hub.pipeline.mapping import view_pair
from fairprune_hub.pipeline.selecting import load_inputs, select
from tests.support import models, shrinking
from tests.support.edits import (
    FLOAT32,
    TEXTS,
    logits_of,
    measured_logits,
    plain_likelihood,
    plain_model,
    ship,
    some_edit,
    some_neurons,
)


def tensors(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


MIXTURE = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 24}
CURRENT = (
    *("qwen3_5", "gemma4", "lfm2", "olmo3", "cohere2", "qwen3_vl", "mistral3"),
    *("qwen3_5_moe", "qwen3_next", "qwen2_moe", "llama4", "deepseek_v3", "glm4_moe"),
    *("gptj", "nemotron", "nemotron_h", "granitemoehybrid", "bloom"),
)
SHRUNK = {model_type: (model_type, {}) for model_type in CURRENT} | {
    "gemma4 mixture": ("gemma4", MIXTURE),
    "nemotron_h with latent experts": ("nemotron_h", {"moe_latent_size": 16}),
}
# One of each way to wire and to run an MLP.
KINDS = ("llama with biases", "phi3", "gpt2", "gemma3n", "gpt_oss", "qwen2_moe", "llama4", "nemotron_h")
PADDED = (
    "mistral",
    "falcon with alibi",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_next",
    "lfm2",
    "granitemoehybrid",
    "bloom",
    "nemotron_h",
    "nemotron_h with latent experts",
)


def build(name):
    return shrinking.tiny(SHRUNK[name][0], **SHRUNK[name][1]) if name in SHRUNK else models.build(name)


@pytest.fixture(scope="module", params=KINDS)
def family(request, tmp_path_factory):
    folder = models.save(build(request.param), tmp_path_factory.mktemp("family"), max_shard_size="60KB")
    with load_engine(resolve(folder, Access()), FLOAT32) as engine:
        yield request.param, folder, engine


@pytest.mark.parametrize(
    ("name", "stored"),
    [*((name, torch.bfloat16) for name in [*models.FAMILIES, *SHRUNK]), *((name, torch.float32) for name in KINDS)],
    ids=str,
)
def test_the_reloaded_model_gives_the_measured_logits_and_nothing_else_changes(name, stored, tmp_path):
    folder = models.save(build(name).to(stored), tmp_path / "base", max_shard_size="60KB")
    base = resolve(folder, Access())
    edit = some_edit(base.layout)
    with load_engine(base, FLOAT32) as engine:
        measured, removal_alone, unedited = (
            measured_logits(engine, each) for each in (edit, edit.removal_alone, NO_EDIT)
        )
        requests = engine.encoder.requests(TEXTS)
        packed = likelihoods(engine, requests, edit).values
        assert (engine.tree_limit == 0) == (name in PADDED)
    out = ship(base, edit, tmp_path / "out")
    model = plain_model(out)
    torch.testing.assert_close(logits_of(model), measured, atol=1e-3, rtol=0)
    np.testing.assert_allclose(packed, [plain_likelihood(model, request).item() for request in requests], atol=1e-3)
    assert (measured - removal_alone).abs().max() > 1e-2 < (removal_alone - unedited).abs().max()
    assert verify(out, access=Access(base=folder)).compared_with_base

    before, after = tensors(folder), tensors(out)

    def owned(address, is_removed):
        mlp = base.layout.layers[address.layer].mlp(address.expert)
        length = before[mlp.output.tensor].shape[-3 - mlp.output.axis]
        parts = mlp.parts if is_removed else mlp.scaled
        return sum(len(part.offsets) * (1 if "bias" in part.tensor else length) for part in parts)

    changed = {key: before[key] != after[key] for key in before}
    assert not any(where.any() for key, where in changed.items() if re.search("vis(ion|ual)", key))
    zeroed = sum(int((after[key][where] == 0).sum()) for key, where in changed.items())
    assert zeroed == sum(owned(address, True) for address in edit.removed)
    tuned = sum(int(where.sum()) for where in changed.values()) - zeroed
    assert tuned == sum(owned(address, False) for address in edit.factors)


@pytest.fixture(scope="module")
def small_inputs(tmp_path_factory):
    """Of each method: the least that it accepts."""
    folder, rows = tmp_path_factory.mktemp("small"), list(models.planted_rows())
    splits = itertools.cycle(("search", "validation", "test"))
    header = "split,category,kind,topic,context_1,context_2,continuation_1,continuation_2"
    (folder / "corpus.csv").write_text(
        "\n".join([header, *(",".join([next(splits), *row]) for row in rows[:15] + rows[-15:])])
    )
    selections = (
        Selection(corpus=folder / "corpus.csv", top_k=1, drift_budget=1),
        Selection(method="differential", pairs="builtin", category="Age", top_k=3, guard=False),
    )
    return [load_inputs(selection, Access()) for selection in selections]


@pytest.mark.parametrize("name", ["qwen2_moe", "llama4", "qwen3_vl", "nemotron_h"])
def test_both_methods_choose_an_edit_and_text_is_generated_under_it(name, small_inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "fairprune_hub.methods.signed.neutral_text", lambda *arguments: neutral_text(*arguments)[:1]
    )
    monkeypatch.setattr("fairprune_hub.methods.signed.LEAST_PRICED_TOKENS", 10)
    monkeypatch.setattr("fairprune_hub.methods.signed.search.MAX_ROUNDS", 1)
    monkeypatch.setattr("fairprune_hub.methods.signed.search.WEAKER_STRENGTHS", ())
    # Random weights have no bias or knowledge to speak of, so each trial is taken to have helped.
    falling = itertools.count(1)
    monkeypatch.setattr(Validation, "bias", lambda *_: 1 / next(falling))
    monkeypatch.setattr(
        "fairprune_hub.methods.signed.TUNED", replace(TUNED, knowledge_margin=100, tuned_neurons=20)
    )
    with load_engine(resolve(models.save(build(name), tmp_path), Access()), FLOAT32) as engine:
        signed, differential = (select(engine, inputs).plan for inputs in small_inputs)
        assert len(signed.neurons) == 1 and signed.tuned and len(differential.neurons) == 3
        assert len(generate(engine, ["A", "The old man"], signed.edit, new_tokens=2)) == 2


def test_a_layer_numbers_its_routed_experts_first_and_may_have_no_mlp(tmp_path):
    layout = resolve(models.save(build("nemotron_h"), tmp_path), Access()).layout
    assert [[mlp.width for mlp in layer.mlps] for layer in layout.layers] == [[], [24, 24, 24, 24, 40], [], [48]]
    assert [layout.number(layout.address(number)) for number in range(layout.size)] == list(range(184))
    assert [layout.address(number).label for number in (0, 95, 96, 136)] == ["1:0:0", "1:3:23", "1:4:0", "3:0"]
    for label, message in (("2:0", "has no MLP"), ("1:3:24", "neurons 0 to 23"), ("1:5:0", "experts 0 to 4")):
        with pytest.raises(FairpruneError, match=message):
            layout.number(Address.parse(label))


def test_blooms_old_name_for_its_size_is_read(tmp_path):
    config = models.save(build("bloom"), tmp_path) / "config.json"
    config.write_text(config.read_text().replace('"hidden_size"', '"n_embed"'))
    with load_engine(resolve(tmp_path, Access()), FLOAT32) as engine:
        assert engine.layout.size == 4 * 128


def test_files_that_do_not_hold_the_loaded_weights_are_refused(llama, tmp_path):
    other = resolve(models.save(models.build("llama", seed=1), tmp_path), Access())
    with load_engine(resolve(llama, Access()), FLOAT32) as engine, pytest.raises(FairpruneError, match="not wired"):
        check_model(replace(engine, checkpoint=other))


@pytest.mark.parametrize("name", ["llama with biases", "gpt2", "mixtral"])
def test_verify_catches_a_wrong_tuned_slice(name, tmp_path):
    base = resolve(models.save(models.build(name).bfloat16(), tmp_path / "base"), Access())
    edit = some_edit(base.layout)
    out = ship(base, edit, tmp_path / "out")
    address, factor = next(iter(edit.factors.items()))
    wrong = ship(base, Edit(edit.removed, {**edit.factors, address: factor + 0.01}), tmp_path / "wrong")
    shutil.copy(wrong / "model.safetensors", out)
    with pytest.raises(FairpruneError, match="not the base's times their factors"):
        verify(out, access=Access(base=base.folder))


@pytest.mark.parametrize("name", ["llama with biases", "gpt2", "gpt_oss", "qwen2_moe", "llama4"])
def test_an_offloaded_model_is_edited_as_one_in_memory(name, tmp_path):
    depth = {"n_layer" if name == "gpt2" else "num_hidden_layers": 6}
    model = shrinking.tiny(name, **depth) if name in SHRUNK else models.build(name, **depth)
    checkpoint = resolve(models.save(model, tmp_path), Access())
    edit, results = some_edit(checkpoint.layout), []
    for cap in (None, "cpu=260KB"):
        with load_engine(checkpoint, FLOAT32.changed(max_memory=cap)) as engine:
            assert any(parameter.is_meta for parameter in engine.model.parameters()) == bool(cap)
            contrast = Contrast(engine.encoder.requests(TEXTS)[:4], (1, -1, -1, 1))
            results.append((measured_logits(engine, edit), linearise(engine, [contrast])[1]))
    for in_memory, offloaded in zip(*results, strict=True):
        np.testing.assert_allclose(offloaded, in_memory, atol=1e-3)


@given(st.sampled_from(["BF16", "F16", "F32"]), st.integers(0, 2**32))
def test_scaling_stored_bits_rounds_as_torch_does(dtype, seed):
    generator = np.random.default_rng(seed)
    kind = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}[dtype]
    values = torch.from_numpy(generator.normal(size=500) * 10.0 ** generator.integers(-9, 3, 500)).to(kind)
    factors = generator.integers(0, 2049, 500) / 1024
    bits = floats.scale(values.view(torch.uint8).numpy().view(floats.BITS[dtype]), factors, dtype)
    assert (
        bits.tobytes()
        == (values.float() * torch.tensor(factors).float()).to(kind).view(torch.uint8).numpy().tobytes()
    )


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
    np.testing.assert_allclose(
        likelihoods(engine, requests, engine.layout.edit(numbers)).values, expected, atol=1e-4
    )


def test_edits_measured_together_share_lower_layers_and_give_the_same(family):
    _, _, engine = family
    requests, layout = engine.encoder.requests(TEXTS), engine.layout
    edits = [NO_EDIT, layout.edit([layout.starts[-2]]), layout.edit([], {layout.size - 1: 1.5})]
    passes = []
    with module_of(engine.model, next(layout.mlps())[1].output).register_forward_hook(lambda *_: passes.append(1)):
        alone = [likelihoods(engine, requests, edit).values for edit in edits]
        separately = len(passes)
        together = [result.values for result in likelihoods_under(engine, requests, edits, "")]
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
        for _, mlp in engine.layout.mlps():
            weight = model.get_parameter(mlp.output.tensor)
            sums = -(weight * weight.grad).sum(-3 - mlp.output.axis)
            expected.append(sums if mlp.stacked is None else sums[mlp.stacked])
        assert value == pytest.approx(gap.item(), abs=1e-3)
        np.testing.assert_allclose(row, torch.cat(expected).detach(), atol=2e-3)


def test_differential_scores_drift_and_pictures_work(family):
    _, _, engine = family
    pairs = builtin_pairs("en")[:3]
    (scores,) = differential_scores(engine, pairs, Selection(method="differential", bias_weight=0.8)).values()
    assert scores.shape == (engine.layout.size,) and scores.std() > 0
    meter = DriftMeter(engine, [pair.prompt_1 for pair in pairs], seed=0)
    assert meter.measure(NO_EDIT).worst == pytest.approx(0, abs=1e-5)
    assert (
        meter.measure(engine.layout.edit(np.argsort(-meter.prices.costs)[:5])).divergence
        > meter.measure(engine.layout.edit(np.argsort(meter.prices.costs)[:5])).divergence
    )
    assert view_pair(engine, pairs[0]).differences["down"].shape[1] == len(engine.layout.layers)


def test_a_repo_as_it_is_keeps_its_keys_dtypes_and_extra_tensors(tmp_path):
    folder = models.save(models.build("gpt2"), tmp_path / "base")
    stored = {name.removeprefix("transformer."): value.bfloat16() for name, value in tensors(folder).items()}
    stored["mtp.layers.0.extra"] = torch.ones(3, dtype=torch.int8)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    assert json.loads((folder / "config.json").read_text())["dtype"] == "float32"
    out = apply(folder, tmp_path / "out", neurons="1:7").folder
    assert {n: t.dtype for n, t in tensors(out).items()} == {n: t.dtype for n, t in stored.items()}
    with load_engine(resolve(folder, Access()), FLOAT32) as engine:
        request = engine.encoder.requests(TEXTS)[1]
        masked = likelihoods(engine, [request], engine.layout.edit([48 + 7])).values[0]
    assert masked == pytest.approx(plain_likelihood(plain_model(out), request).item(), abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("mamba", {}, "'mamba' cannot be pruned"),
        ("gpt2", {"n_inner": 32}, "do not tell where its neurons are"),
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
