"""Loads a checkpoint through accelerate, for measuring only."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants

from fairprune_hub.checkpoint import skeleton
from fairprune_hub.checkpoint.folder import Checkpoint, tokenizer_folder
from fairprune_hub.engine import placement, processes
from fairprune_hub.engine.cache import RESULTS_SINCE, Cache
from fairprune_hub.engine.checks import check_model
from fairprune_hub.engine.core import Engine, forward_errors
from fairprune_hub.engine.offloading import offload_folder
from fairprune_hub.engine.products import Products
from fairprune_hub.engine.taps import Taps
from fairprune_hub.engine.text import Encoder
from fairprune_hub.errors import FairpruneError
from fairprune_hub.options import Runtime
from fairprune_hub.progress import Progress, silent

MAX_TREE_TOKENS = 4096
LENGTHS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# Past any of these, attention or the position encoding depends on more than a tree mask expresses.
WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "original_max_position_embeddings")


@contextmanager
def load_engine(checkpoint: Checkpoint, runtime: Runtime, progress: Progress = silent) -> Iterator[Engine]:
    progress("Loading the model", 0, 1)
    processes.join()
    assets = runtime.cache_dir or Path(constants.HF_ASSETS_CACHE) / "fairprune"
    with offload_folder(assets) as offload:
        dtype = placement.choose_dtype(runtime, checkpoint.parameters)
        model, tokenizer = _load(checkpoint, runtime, dtype, offload)
        layout = skeleton.layout_in_memory(model, checkpoint.config, checkpoint.layout)
        if any(parameter.is_meta for parameter in model.parameters()):
            for layer in layout.layers:
                placement.recompute_in_backward(model.get_submodule(layer.name))

        config = model.config.get_text_config()
        lengths = (getattr(config, name, None) for name in LENGTHS)
        max_length = next((length for length in lengths if isinstance(length, int) and length > 0), 2048)
        windows = [window for name in WINDOWS if isinstance(window := getattr(config, name, None), int)]
        device = model.get_input_embeddings().weight.device
        device = placement.default_device() if device.type == "meta" else device
        identity = [RESULTS_SINCE, checkpoint.hashes, checkpoint.config, str(dtype), device.type]
        engine = Engine(
            checkpoint=checkpoint,
            model=model,
            layout=layout,
            taps=Taps(model, layout, checkpoint),
            products=Products(model, dtype, may_round=runtime.dtype == "auto" and device.type == "cpu"),
            encoder=Encoder(tokenizer, max_length),
            cache=Cache(assets if runtime.cache else None, json.dumps(identity)),
            device=device,
            dtype=dtype,
            batch_tokens=runtime.batch_tokens or _batch_tokens(config.hidden_size, device),
            tree_limit=min(MAX_TREE_TOKENS, max_length, *(window for window in windows if window > 0)),
            progress=progress,
        )
        del model
        try:
            with placement.attention_kernels(device):
                with forward_errors():
                    check_model(engine)
                progress("Loading the model", 1, 1)
                yield engine
        finally:
            del engine.model, engine.products
            gc.collect()  # Hooks tie the modules in cycles.
            torch.cuda.empty_cache()


def _batch_tokens(hidden_size: int, device: torch.device) -> int:
    """Larger passes gain little speed, and their activations are kept for the backward pass."""
    return max(576 if device.type == "cpu" else 1024, hidden_size // 2)


def _load(checkpoint: Checkpoint, runtime: Runtime, dtype: torch.dtype, offload: Path) -> tuple[Any, Any]:
    device_map = placement.choose_device_map(runtime, shared=processes.count() > 1)
    max_memory = placement.parse_max_memory(runtime.max_memory)
    text_config = checkpoint.config.get("text_config") or checkpoint.config
    with skeleton.loading_errors(checkpoint.folder):
        _, loader = skeleton.read_classes(checkpoint.folder, runtime.trust_remote_code)
        tokenizer = skeleton.read_tokenizer(
            tokenizer_folder(checkpoint.folder, checkpoint.root), runtime.trust_remote_code
        )
        model, report = loader.from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            device_map=device_map,
            max_memory=max_memory,
            offload_folder=str(offload),
            use_safetensors=True,
            trust_remote_code=runtime.trust_remote_code,
            output_loading_info=True,
            # The fused attention kernel leaves out a soft cap on attention scores.
            attn_implementation="eager" if text_config.get("attn_logit_softcapping") else None,
        )
    if random := sorted(map(str, [*report["missing_keys"], *report["mismatched_keys"]])):
        raise FairpruneError(
            f"The checkpoint lacks {len(random)} tensors, such as {random[0]}, which would be filled at "
            "random. Use a complete causal language model."
        )
    return model.eval().requires_grad_(False), tokenizer
