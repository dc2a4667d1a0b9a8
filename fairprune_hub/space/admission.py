"""What a Space accepts from strangers. It is checked on every request, before anything is downloaded."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi

from fairprune_hub.checkpoint.folder import ADAPTER_CONFIG, is_wanted, open_folder
from fairprune_hub.checkpoint.places import ADDRESS, Place, locate
from fairprune_hub.errors import FairpruneError
from fairprune_hub.hub import hub_errors
from fairprune_hub.options import Access
from fairprune_hub.plan import REPO_ID, Plan

MAX_PARAMETERS = 2_000_000_000
MAX_DOWNLOAD_BYTES = 8 * 10**9
MAX_UPLOAD_BYTES = 2 * 2**20
MAX_PLAN_BYTES = 20 * 2**20
MAX_PROMPT_CHARACTERS = 500
MAX_TYPED_ROWS = 500
MAX_QUEUE = 20
MAX_ACTIVE_JOBS = 3
MAX_TESTED_SELECTIONS = 20
MAX_JOB_SECONDS = 3 * 3600
LOOK_UP_SECONDS = 60
MODEL_LIMITS = f"{MAX_PARAMETERS / 1e9:.0f} billion parameters and {MAX_DOWNLOAD_BYTES / 1e9:.0f} GB"
ELSEWHERE = "run fairprune on your own machine."
# Seconds per 100 million parameters on two CPU cores, from runs of SmolLM2 for one category and for nine.
RUN_SECONDS, CATEGORY_SECONDS = 155, 40


@dataclass(frozen=True)
class Admitted:
    revision: str | None = None
    parameters: int = 0
    """0 where it is not known: off a Space, the pipeline itself judges adapters, subfolders and GGUF files."""
    download_bytes: int = 0
    is_edited: bool = False

    def minutes(self, searched_categories: int) -> int:
        return max(1, round(self.parameters / 1e8 * (RUN_SECONDS + CATEGORY_SECONDS * searched_categories) / 60))


def model_name(typed: str) -> str:
    """The id, where a model's address was pasted."""
    name = typed.strip()
    if ADDRESS.match(name) and isinstance(place := locate(name, None), Place):
        return place.repo_id if place.path is None and place.revision in (None, "main") else name
    return name


def admit(model: str, access: Access, hosted: bool, revision: str | None = None) -> Admitted:
    if not hosted and model and (folder := Path(model).expanduser()).is_dir():
        return Admitted() if (folder / ADAPTER_CONFIG).exists() else Admitted(None, open_folder(folder).parameters)
    if not re.fullmatch(REPO_ID, model, re.ASCII) or ".." in model:
        if model and not hosted:
            return Admitted()
        raise FairpruneError("Give “Model” as a Hub id, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    api = HfApi(token=access.token)
    with hub_errors(model, "look up"):
        info = api.model_info(model, revision=revision, files_metadata=True, timeout=LOOK_UP_SECONDS)
        if info.gated:  # Its details are public, and its files may be in the shared cache.
            api.auth_check(model)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    if ADAPTER_CONFIG in sizes:
        if hosted:  # Its base would be fetched, whatever its size.
            raise FairpruneError(f"{model} is an adapter. Give the merged model, or {ELSEWHERE}")
        return Admitted(info.sha)
    if not any(is_wanted(name) and name.endswith(".safetensors") for name in sizes):
        raise FairpruneError(f"{model} has no safetensors weights. Choose a model that has.")
    size = sum(size for name, size in sizes.items() if is_wanted(name))
    parameters = info.safetensors.total if info.safetensors else size // 2
    size = size or 2 * parameters
    if hosted and not (parameters <= MAX_PARAMETERS and 0 < size <= MAX_DOWNLOAD_BYTES):
        raise FairpruneError(
            f"{model} has {parameters / 1e9:.1f} billion parameters in {size / 1e9:.1f} GB, which is outside this "
            f"Space's limits of {MODEL_LIMITS}. Choose a smaller model, or {ELSEWHERE}"
        )
    if hosted and sizes.get(Plan.FILE_NAME, 0) > MAX_PLAN_BYTES:
        raise FairpruneError(
            f"The plan in {model} is over this Space's limit. Choose another model, or {ELSEWHERE}"
        )
    return Admitted(info.sha, parameters, size, Plan.FILE_NAME in sizes)


def admit_base_of(model: str, revision: str | None, access: Access) -> None:
    """An edited model is checked beside its base, which a Space must then admit as well."""
    with hub_errors(model, "look up"), tempfile.TemporaryDirectory() as scratch:
        path = HfApi(token=access.token).hf_hub_download(
            model, Plan.FILE_NAME, revision=revision, cache_dir=scratch
        )
        base = Plan.load(path).base
    if base.repo_id is None or base.adapter or base.subfolder:
        raise FairpruneError(f"{model} was edited from a base that is no plain Hub model. To check it, {ELSEWHERE}")
    admit(base.repo_id, access, True, base.revision)


def check_prompt(prompt: str) -> None:
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise FairpruneError(f"A prompt may have {MAX_PROMPT_CHARACTERS} characters. Shorten it.")
