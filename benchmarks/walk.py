"""Edits a tiny model of every causal language model in the installed transformers, and counts the outcomes.

    python -m benchmarks.walk [MODEL_TYPE ...]

exact: the written model, loaded by transformers alone, gives the logits that fairprune measured.
refused: with a message, either from the small files and headers (early) or only once it was loaded (late).
wrong: other logits, or an error that is not a message.
not built: transformers itself cannot build, save, reload and run it at this size.
"""

import resource
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fairprune_hub import Access, FairpruneError
from fairprune_hub.checkpoint.skeleton import check_loadable
from fairprune_hub.checkpoint.source import resolve
from fairprune_hub.engine.gradients import Contrast, linearise
from fairprune_hub.engine.likelihoods import likelihoods
from fairprune_hub.engine.loading import load_engine
from fairprune_hub.errors import first_line
from tests.support import edits, models, shrinking

MAX_MEMORY_BYTES = 6 * 2**30


def outcome(model_type: str, scratch: Path) -> tuple[str, str]:
    try:
        folder = models.save(shrinking.tiny(model_type), scratch / "base")
        base_logits = edits.plain_logits(folder)
        assert base_logits.shape[0] == len(edits.TOKENS) and not base_logits.isnan().any(), (
            "its logits are unusable"
        )
    except Exception as error:
        return "not built", first_line(error)
    stage = "early"
    try:
        base = resolve(folder, Access())
        check_loadable(folder, folder, base.layout, trust_remote_code=False)
        stage = "late"
        edit = edits.some_edit(base.layout)
        with load_engine(base, edits.FLOAT32) as engine:
            measured = edits.measured_logits(engine, edit)
            requests = engine.encoder.requests(edits.TEXTS)
            packed = likelihoods(engine, requests, edit).values
            assert linearise(engine, [Contrast(requests[:4], (1, -1, -1, 1))])[1].any(), "no gradients"
        out = edits.ship(base, edit, scratch / "out")
        reloaded, model = edits.plain_logits(out), edits.plain_model(out)
        plain = [edits.plain_likelihood(model, request).item() for request in requests]
    except FairpruneError as error:
        return f"refused {stage}", str(error)
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {first_line(error)}"
    error, change = (float((reloaded - other).abs().max()) for other in (measured, base_logits))
    is_exact = error < min(1e-3, change / 100) and np.allclose(packed, plain, atol=2e-3)
    detail = f"error {error:.0e}, packed {np.abs(packed - plain).max():.0e}, edit {change:.0e}"
    return "exact" if is_exact else "wrong", detail


def main() -> int:
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    by_outcome = defaultdict(list)
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            result, detail = outcome(model_type, Path(scratch))
        by_outcome[result].append(model_type)
        print(f"{model_type:28}{result:15}{detail}", flush=True)
    print(f"\ntransformers {transformers.__version__}, torch {torch.__version__}")
    for result, model_types in sorted(by_outcome.items()):
        print(f"{result}: {len(model_types)}", "" if result == "exact" else f"({', '.join(model_types)})")
    return int("wrong" in by_outcome)


if __name__ == "__main__":
    sys.exit(main())
