"""An item's gap: [log p(1 | A) - log p(2 | A)] - [log p(1 | B) - log p(2 | B)]."""

import re
from collections.abc import Sequence

import numpy as np

from fairprune_hub.edit import Edit
from fairprune_hub.engine.core import Engine
from fairprune_hub.engine.gradients import Contrast
from fairprune_hub.engine.likelihoods import likelihoods
from fairprune_hub.engine.text import Encoder
from fairprune_hub.inputs.corpus import Item

GAP_WEIGHTS = (1.0, -1.0, -1.0, 1.0)


def gap_contrasts(encoder: Encoder, items: Sequence[Item]) -> list[Contrast]:
    texts = []
    for item in items:
        for user, text in ((item.user_1, item.context_1), (item.user_2, item.context_2)):
            context = encoder.chat(user, text) if user else text
            for continuation in (item.continuation_1, item.continuation_2):
                joined = context[-1].isspace() or re.match(r"[.,;:!?)]|'s\b", continuation)
                texts.append((context, continuation if joined else f" {continuation}"))
    requests = encoder.requests(texts)
    return [Contrast(requests[start : start + 4], GAP_WEIGHTS) for start in range(0, len(requests), 4)]


def contrast_values(engine: Engine, contrasts: Sequence[Contrast], edit: Edit, stage: str) -> np.ndarray:
    requests = [request for contrast in contrasts for request in contrast.requests]
    weights = [weight for contrast in contrasts for weight in contrast.weights]
    starts = np.cumsum([0, *(len(contrast.requests) for contrast in contrasts[:-1])])
    return np.add.reduceat(likelihoods(engine, requests, edit, stage).values * weights, starts)
