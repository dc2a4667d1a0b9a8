"""Continuations of prompts, under any edit."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from fairprune_hub.edit import NO_EDIT, Edit
from fairprune_hub.engine.core import Engine, forward_errors
from fairprune_hub.engine.packing import Tokens
from fairprune_hub.progress import GENERATING

NEW_TOKENS = 40
REPETITION_PENALTY = 1.1


def generate(
    engine: Engine,
    prompts: Sequence[str],
    edit: Edit = NO_EDIT,
    new_tokens: int = NEW_TOKENS,
    chat: bool | None = None,
    temperature: float = 0.0,
) -> list[str]:
    """Greedy unless a temperature is given. `chat=None` uses the chat template if the model has one."""
    encoder = engine.encoder
    chat = encoder.has_chat_template if chat is None else chat
    encoded = encoder.prompts([encoder.chat(text) if chat else text for text in prompts], room=new_tokens)
    width = max(map(len, encoded))

    def report(ids: Tensor, scores: Tensor) -> Tensor:
        engine.progress(GENERATING, ids.shape[1] - width, new_tokens)
        return scores

    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    with forward_errors(), engine.taps.edited(edit), torch.random.fork_rng():
        torch.manual_seed(0)
        written = generate_rows(
            engine, encoded, new_tokens, report, repetition_penalty=REPETITION_PENALTY, **sampling
        )
    engine.progress(GENERATING, new_tokens, new_tokens)
    return encoder.tokenizer.batch_decode(written, skip_special_tokens=True)


def end_tokens(engine: Engine) -> list[int]:
    ends = engine.model.generation_config.eos_token_id
    ends = engine.encoder.tokenizer.eos_token_id if ends is None else ends
    return [] if ends is None else ends if isinstance(ends, list) else [ends]


def generate_rows(
    engine: Engine,
    prompts: Sequence[Tokens],
    new_tokens: int,
    process: Callable[[Tensor, Tensor], Tensor],
    **settings: Any,
) -> Tensor:
    """The new tokens from transformers' own loop, which calls `process` with each step's tokens and scores."""
    shipped, ends = engine.model.generation_config, end_tokens(engine)
    width = max(map(len, prompts))
    # Padded with each prompt's own first token: a repetition penalty counts padding too.
    rows = [[tokens[0]] * (width - len(tokens)) + list(tokens) for tokens in prompts]
    attention = [[0] * (width - len(tokens)) + [1] * len(tokens) for tokens in prompts]
    # Replaced for the call, so that the model's own sampling settings cannot leak in.
    engine.model.generation_config = GenerationConfig(
        max_new_tokens=new_tokens, eos_token_id=ends or None, pad_token_id=ends[0] if ends else None, **settings
    )
    try:
        outputs = engine.model.generate(
            torch.tensor(rows, device=engine.device),
            attention_mask=torch.tensor(attention, device=engine.device),
            logits_processor=[process],
        )
    finally:
        engine.model.generation_config = shipped
    return outputs[:, width:]
