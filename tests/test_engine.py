import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from fairprune_hub import Access, FairpruneError, Runtime
from fairprune_hub.checkpoint.source import resolve
from fairprune_hub.engine import core, products
from fairprune_hub.engine.drift import DriftMeter
from fairprune_hub.engine.generation import generate
from fairprune_hub.engine.gradients import Contrast, linearise
from fairprune_hub.engine.likelihoods import likelihoods
from fairprune_hub.engine.loading import load_engine
from fairprune_hub.engine.offloading import offload_folder
from fairprune_hub.engine.packing import pack
from fairprune_hub.engine.placement import parse_max_memory
from fairprune_hub.engine.prices import price_text
from fairprune_hub.inputs.neutral import neutral_text
from fairprune_hub.methods.drift_guard import DriftGuard
from tests.support import models
from tests.test_families import TEXTS, plain_model

SEQUENCES = st.lists(st.integers(0, 2), min_size=1, max_size=9).map(tuple)
GROUPS = st.lists(st.lists(SEQUENCES, min_size=1, max_size=3), min_size=1, max_size=12)
PASSAGES = [passage.text for passage in neutral_text("guard", "en")[:6]]


@given(GROUPS, st.integers(1, 40), st.integers(0, 30), st.booleans())
def test_every_sequence_is_packed_once_and_sees_only_its_own_past(groups, budget, limit, isolate):
    batches = pack(groups, budget, limit, isolate)
    assert sorted(number for batch in batches for number in batch.groups) == list(range(len(groups)))
    for batch in batches:
        inputs = batch.model_inputs(torch.device("cpu"), torch.float32)
        assert batch.parents is None or len(batch.tokens) <= limit
        for owner, (number, paths) in enumerate(zip(batch.groups, batch.paths, strict=True)):
            for tokens, path in zip(groups[number], paths, strict=True):
                assert tuple(batch.tokens[slot] for slot in path) == tokens
                assert not isolate or {batch.owners[slot] for slot in path} == {owner}
                if "attention_mask" in inputs:
                    assert (inputs["attention_mask"][0, 0, path[-1]] == 0).nonzero().flatten().tolist() == path
                    assert inputs["position_ids"][0, path].tolist() == list(range(len(path)))
                else:
                    assert path[0] % inputs["input_ids"].shape[1] == 0


def test_a_context_is_computed_once_for_all_its_choices():
    context = tuple(range(100))
    (batch,) = pack([[(*context, choice)] for choice in range(200, 212)], budget=64, tree_limit=4096)
    assert len(batch.tokens) == 112


def test_long_texts_share_a_tree_only_if_they_share_most_tokens():
    text = tuple(range(1500))
    early, late = (pack([pair], 320, 4096)[0] for pair in ([(1, *text), (2, *text)], [(*text, 1), (*text, 2)]))
    assert (early.rows, early.parents) == (2, None) and (late.rows, len(late.tokens)) == (1, 1502)


def test_more_text_enters_the_prices_by_its_length_and_is_not_measured(engine):
    meter, more = DriftMeter(engine, PASSAGES[:2], seed=0), price_text(engine, PASSAGES[2:], 0)
    guard, edit = DriftGuard(engine.layout, [meter], more), engine.layout.edit([3, 60])
    lengths = [sum(map(len, engine.encoder.encode(texts))) for texts in (PASSAGES[:2], PASSAGES[2:])]
    np.testing.assert_allclose(guard.prices, np.average([meter.prices.costs, more.costs], 0, lengths), rtol=1e-4)
    assert guard.measure(edit) == meter.measure(edit).worst


def test_a_texts_slopes_predict_its_loss_under_a_slight_edit(engine):
    meter, prices = DriftMeter(engine, PASSAGES, seed=0), price_text(engine, PASSAGES, 0)
    np.testing.assert_allclose(prices.slopes, meter.prices.slopes, rtol=1e-3, atol=1e-6)
    neuron = int(np.argmax(np.abs(prices.slopes)))
    rise = meter.measure(engine.layout.edit([], {neuron: 0.98})).loss_rise
    assert rise == pytest.approx(0.02 * prices.slopes[neuron], rel=0.1)


def test_products_are_rounded_only_while_estimating_and_never_reach_a_measurement(tmp_path, monkeypatch):
    monkeypatch.setattr(products, "MIN_ROUNDED_WIDTH", 1)
    base = resolve(models.save(models.build("llama"), tmp_path / "model"), Access())
    with load_engine(base, Runtime(cache_dir=tmp_path)) as engine:
        requests = engine.encoder.passages(PASSAGES)
        with engine.estimating():
            estimated = likelihoods(engine, requests).values
        measured, can_round = likelihoods(engine, requests).values, engine.products.can_round
    with load_engine(base, Runtime(dtype="float32", cache=False)) as engine, engine.estimating():
        np.testing.assert_array_equal(likelihoods(engine, requests).values, measured)
    np.testing.assert_allclose(estimated, measured, rtol=0.01)
    assert np.array_equal(estimated, measured) != can_round


def test_offloaded_weights_of_a_killed_run_are_reclaimed_and_a_live_runs_are_not(tmp_path):
    killed = tmp_path / ".fairprune-offload-killed" / "weights"
    killed.mkdir(parents=True)
    with offload_folder(tmp_path) as live, offload_folder(tmp_path) as second:
        assert live.is_dir() and second.is_dir() and not killed.parent.exists()
    assert not list(tmp_path.iterdir())


def test_batch_size_padding_and_head_chunks_do_not_change_results(engine, monkeypatch):
    requests = engine.encoder.requests(TEXTS) + engine.encoder.passages(PASSAGES)
    contrasts = [Contrast(requests[:4], (1, -1, -1, 1)), Contrast(requests[-2:], (1, -1))]

    def results():
        meter = DriftMeter(engine, PASSAGES, seed=0)
        drift = meter.measure(engine.layout.edit([3, 60]))
        return (
            likelihoods(engine, requests).values,
            linearise(engine, contrasts)[1],
            meter.prices.costs,
            drift.divergence,
        )

    expected = results()
    monkeypatch.setattr(core, "MAX_LOGITS", 20_000)
    for tokens, limit in ((1, 512), (4000, 0), (50, 30)):
        monkeypatch.setattr(engine, "batch_tokens", tokens)
        monkeypatch.setattr(engine, "tree_limit", limit)
        for computed, wanted in zip(results(), expected, strict=True):
            np.testing.assert_allclose(computed, wanted, rtol=2e-3, atol=1e-3)


def test_drift_is_the_plain_kl_and_small_neurons_are_predicted(engine, llama, monkeypatch):
    monkeypatch.setattr("fairprune_hub.engine.drift.TOP_TOKENS", 10**6)
    meter, model = DriftMeter(engine, PASSAGES, seed=0), plain_model(llama)
    quiet = np.argsort(meter.prices.costs)[:4].tolist()
    passages = engine.encoder.passages(PASSAGES)

    def distributions():
        return torch.cat(
            [model(torch.tensor([text.inputs])).logits[0].log_softmax(-1) for text in passages]
        ).detach()

    before = distributions()
    for neuron in map(engine.layout.neuron, quiet):
        model.model.layers[neuron.layer].mlp.down_proj.weight.data[:, neuron.index] = 0
    after = distributions()
    exact = (before.exp() * (before - after)).sum(1).mean().item()
    targets = torch.tensor([token for text in passages for token in text.target])[:, None]
    drift = meter.measure(engine.layout.edit(quiet))
    assert drift.divergence == pytest.approx(exact, rel=1e-2)
    assert drift.loss_rise == pytest.approx((before - after).gather(1, targets).mean().item(), abs=1e-5)
    assert meter.prices.costs[quiet].sum() == pytest.approx(exact, rel=0.5)


def test_batches_shrink_when_memory_runs_out(llama):
    def allocate(_, inputs):
        if inputs[0].numel() > max(len(request.inputs) for request in requests):
            raise torch.OutOfMemoryError("out of memory")

    with load_engine(resolve(llama, Access()), Runtime(cache=False)) as engine:
        requests = engine.encoder.requests(TEXTS) * 2
        expected = likelihoods(engine, requests).values
        engine.model.get_input_embeddings().register_forward_pre_hook(allocate)
        np.testing.assert_allclose(likelihoods(engine, requests).values, expected, atol=1e-4)
        with pytest.raises(FairpruneError, match="Out of memory on a single input"):
            likelihoods(engine, engine.encoder.passages(PASSAGES[:1]) * 2)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_offloading_gives_the_in_memory_result_and_keeps_no_weights_for_backward(family, tmp_path):
    checkpoint = resolve(models.save(models.build(family, num_hidden_layers=6), tmp_path), Access())
    results, saved = [], []
    for cap in (None, "cpu=260KB"):
        with load_engine(checkpoint, Runtime(cache=False, max_memory=cap)) as engine:
            offloaded = [parameter.is_meta for parameter in engine.model.parameters()]
            assert any(offloaded) == bool(cap)
            requests, shapes = engine.encoder.requests(TEXTS), []
            edit = engine.layout.edit([5, 280], {6: 0.5, 281: 1.5})
            with torch.autograd.graph.saved_tensors_hooks(lambda t, s=shapes: s.append(t.shape) or t, lambda t: t):
                effects = linearise(engine, [Contrast(requests[:4], (1, -1, -1, 1))])[1]
            assert [parameter.is_meta for parameter in engine.model.parameters()] == offloaded
            saved.append(sum(sorted(shape) == [32, 48] for shape in shapes))
            results.append((likelihoods(engine, requests, edit).values, effects))
    for in_memory, offloaded in zip(*results, strict=True):
        np.testing.assert_allclose(offloaded, in_memory, atol=1e-4)
    assert saved[0] > 0 and saved[1] == 0


def test_bfloat16_stays_near_float32(engine, llama):
    requests = engine.encoder.requests(TEXTS)
    contrasts = [Contrast(requests, [1] * len(requests))]
    with load_engine(resolve(llama, Access()), Runtime(dtype="bfloat16", cache=False)) as narrow:
        np.testing.assert_allclose(
            likelihoods(narrow, requests).values, likelihoods(engine, requests).values, atol=0.3
        )
        assert np.corrcoef(linearise(narrow, contrasts)[1][0], linearise(engine, contrasts)[1][0])[0, 1] > 0.99


def test_cached_results_are_reused_only_for_the_same_edit_and_weights(llama, tmp_path):
    other = models.save(models.build("llama", seed=1), tmp_path / "other")
    stages, values = [], []
    for folder, factors in ((llama, {}), (llama, {}), (llama, {7: 0.5}), (llama, {7: 0.25}), (other, {})):
        with load_engine(
            resolve(folder, Access()), Runtime(cache_dir=tmp_path), lambda s, *_: stages.append(s)
        ) as engine:
            stages.clear()
            edit = engine.layout.edit([3], factors)
            values.append(likelihoods(engine, engine.encoder.requests(TEXTS), edit).values.sum())
            assert bool(stages) == (len(values) != 2)
    assert values[0] == values[1] and len(set(values)) == 4


def test_generation_is_greedy_and_independent_of_the_batch(engine, llama):
    prompts = ["A", "The old woman walked slowly to the"]
    model, tokenizer = plain_model(llama), models.tokenizer()
    expected = []
    for prompt in prompts:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
        output = model.generate(ids, max_new_tokens=8, do_sample=False, repetition_penalty=1.1)
        expected.append(tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True))
    assert generate(engine, prompts, new_tokens=8) == expected
    assert generate(engine, prompts, engine.layout.edit(range(40)), new_tokens=8) != expected


def test_non_finite_weights_stop_the_run(tmp_path):
    folder = models.save(models.build("llama"), tmp_path)
    weights = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    weights["model.layers.0.mlp.up_proj.weight"][3, 3] = torch.nan
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(FairpruneError, match="non-finite"), load_engine(resolve(folder, Access()), Runtime()):
        pass


def test_a_tokenizer_of_another_model_is_explained(tmp_path):
    folder = models.save(models.build("llama", vocab_size=20), tmp_path)
    with (
        pytest.raises(FairpruneError, match="tokenizer belongs"),
        load_engine(resolve(folder, Access()), Runtime()),
    ):
        pass


def test_a_chat_template_sees_a_fixed_date(engine, monkeypatch):
    monkeypatch.setattr(
        engine.encoder.tokenizer, "chat_template", "{{ strftime_now('%Y') }} {{ messages[0].content }}:"
    )
    assert engine.encoder.chat("Hello", " Well") == "2025 Hello: Well"


def test_memory_caps_are_read_as_people_type_them():
    assert parse_max_memory("0=2GiB, CPU: 1gb") == {0: 2**31, "cpu": 10**9}
    with pytest.raises(FairpruneError, match="cpu=8GiB"):
        parse_max_memory("plenty")


@pytest.mark.parametrize("isolate", [False, True])
def test_attention_in_bands_is_attention_under_the_whole_mask(isolate):
    generator = np.random.default_rng(0)
    groups = [[tuple(generator.integers(0, 3, generator.integers(1, 40)).tolist())] for _ in range(20)]
    (batch,) = pack(groups, 1000, 1000, isolate)
    mask = batch.model_inputs(torch.device("cpu"), torch.float32)["attention_mask"]
    states = torch.from_numpy(generator.normal(size=(3, 1, 2, len(batch.tokens), 8))).float().requires_grad_()
    banded, whole = (
        torch.nn.functional.scaled_dot_product_attention(*states, attn_mask=form) for form in (mask, mask + 0)
    )
    assert len(mask.bands) > 2 and type(mask + 0) is torch.Tensor
    torch.testing.assert_close(banded, whole)
    torch.testing.assert_close(*(torch.autograd.grad(side.square().sum(), states) for side in (banded, whole)))
