"""What a Space accepts from strangers. It is checked on every request, before anything is downloaded."""

import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi

from fairprune_hub.checkpoint.source import is_wanted, open_folder
from fairprune_hub.errors import FairpruneError
from fairprune_hub.hub import hub_errors
from fairprune_hub.options import Access
from fairprune_hub.plan import REPO_ID

MAX_PARAMETERS = 2_000_000_000
MAX_DOWNLOAD_BYTES = 8 * 10**9
MAX_UPLOAD_BYTES = 2 * 2**20
MAX_PROMPT_CHARACTERS = 500
MAX_TYPED_ROWS = 500
MAX_QUEUE = 20
MAX_JOB_SECONDS = 3 * 3600
LIMITS = (
    f"Models up to {MAX_PARAMETERS / 1e9:.0f} billion parameters and {MAX_DOWNLOAD_BYTES / 1e9:.0f} GB, uploads up "
    f"to {MAX_UPLOAD_BYTES // 2**20} MiB, {MAX_TYPED_ROWS} typed rows, prompts up to {MAX_PROMPT_CHARACTERS} "
    f"characters, {MAX_QUEUE} waiting jobs, {MAX_JOB_SECONDS // 3600} hours a job."
)
# Seconds per 100 million parameters on two CPU cores, from runs of SmolLM2-135M.
REPORT_SECONDS, SEARCH_SECONDS = 150, 75


@dataclass(frozen=True)
class Admitted:
    revision: str | None
    parameters: int
    download_bytes: int

    def minutes(self, searched_categories: int) -> int:
        return max(1, round(self.parameters / 1e8 * (REPORT_SECONDS + SEARCH_SECONDS * searched_categories) / 60))


def admit(model: str, access: Access, hosted: bool, revision: str | None = None) -> Admitted:
    if not hosted and model and Path(model).expanduser().is_dir():
        return Admitted(None, open_folder(Path(model).expanduser()).parameters, 0)
    if not re.fullmatch(REPO_ID, model, re.ASCII) or ".." in model:
        raise FairpruneError("Give the model as a Hub id, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    api = HfApi(token=access.token)
    with hub_errors(model, "look up"):
        info = api.model_info(model, revision=revision, files_metadata=True)
        if info.gated:  # Its details are public, and its files may be in the shared cache.
            api.auth_check(model)
    files = [file for file in info.siblings or [] if is_wanted(file.rfilename)]
    if not any(file.rfilename.endswith(".safetensors") for file in files):
        raise FairpruneError(f"{model} has no safetensors weights. Choose a model that has.")
    size = sum(file.size or 0 for file in files)
    parameters = info.safetensors.total if info.safetensors else size // 2
    size = size or 2 * parameters
    if hosted and not (parameters <= MAX_PARAMETERS and 0 < size <= MAX_DOWNLOAD_BYTES):
        raise FairpruneError(
            f"{model} has {parameters / 1e9:.1f} billion parameters in {size / 1e9:.1f} GB, which is outside this "
            f"Space's limits. {LIMITS} Choose a smaller model, or run fairprune on your own machine."
        )
    return Admitted(info.sha, parameters, size)


def check_prompt(prompt: str) -> None:
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise FairpruneError(f"A prompt may have {MAX_PROMPT_CHARACTERS} characters. Shorten it.")
