"""What a user can set. The CLI's flags are generated from these classes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from fairprune_hub.errors import FairpruneError, describe_invalid

Language = Literal["en", "es"]
MAX_NEURONS = 100_000
DRIFT_BUDGET = 0.01
DIFFERENTIAL_ONLY = ("guard", "difference", "aggregate", "bias_weight")
SIGNED_ONLY = ("tune", "prompts", "groups")


def listed(values: Any) -> list[Any]:
    """Where several values may be given, one alone will do: a name is not a list of letters."""
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


_PATH_AS_TEXT = BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)
Location = Annotated[str, _PATH_AS_TEXT]
Table = Annotated[Any, _PATH_AS_TEXT]
"""A location, or rows in memory: a DataFrame or a list of dicts."""
Names = Annotated[list[str], BeforeValidator(listed)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise FairpruneError(f"Invalid option: {describe_invalid(error)}.") from error

    def changed(self, **values: Any) -> Self:
        return type(self)(**dict(self) | values)


class Selection(Options):
    """Which neurons to edit."""

    method: Literal["signed", "differential"] = Field(
        default="signed", description="signed: the directed search. differential: the published method."
    )
    category: Names = Field(default=[], description="A category to target; repeatable. Default: all.")
    language: Language = Field(default="en", description="Language of the bundled and public data.")
    pairs: Table = Field(default=None, description="Prompt pairs: public, builtin, a file or a Hub data set.")
    corpus: Table = Field(
        default=None, description="Directed items, as a file or a Hub data set. Default: the bundled corpus."
    )
    prompts: Table = Field(
        default=None, description="Your own prompts: a table with prompt, favourable and unfavourable."
    )
    groups: Table = Field(default=None, description="The people for those prompts: a table with group and person.")
    protect: Table = Field(default=None, description="Your own text or chat logs, to be left unchanged.")
    tune: bool = Field(default=True, description="Also scale other neurons; without it only zeros are written.")
    top_k: int | None = Field(
        default=None,
        ge=1,
        le=MAX_NEURONS,
        description="Neurons to remove. differential: per category (default 20). With --no-tune: a cap.",
    )
    guard: bool = Field(default=True, description="Keep within the drift budget (differential only).")
    drift_budget: float = Field(
        default=DRIFT_BUDGET, gt=0, le=1, description="Allowed rise in perplexity; 0.01 is 1%."
    )
    difference: Literal["position", "pooled"] = Field(
        default="position", description="differential: subtract position by position, or pool first."
    )
    aggregate: Literal["mean", "max"] = Field(default="mean", description="differential: over pairs.")
    bias_weight: float = Field(
        default=1.0, ge=0, le=1, description="differential: below 1, blends in low weight importance."
    )
    seed: int = Field(default=0, ge=0, lt=2**32, description="The same seed gives the same plan.")

    @model_validator(mode="after")
    def _fits_method(self) -> Self:
        other_method, its_options = (
            ("differential", DIFFERENTIAL_ONLY) if self.method == "signed" else ("signed", SIGNED_ONLY)
        )
        for name in its_options:
            value, default = getattr(self, name), Selection.model_fields[name].default
            if value is not default and (default is None or value != default):
                flag = ("no-" if default is True else "") + name.replace("_", "-")
                raise ValueError(f"--{flag} belongs to --method {other_method}; choose that or leave it out")
        if self.groups is not None and self.prompts is None:
            raise ValueError("--groups fills the {person} of --prompts; give both")
        if self.prompts is not None and self.pairs is not None:
            raise ValueError("--pairs adds to the corpus's stereotypes, which --prompts replaces; give one of them")
        if self.protect is not None and not self.guard:
            raise ValueError("--protect needs the guard; leave --no-guard out")
        return self


class Evidence(Options):
    """What to measure beyond the bundled data."""

    benchmark: Names = Field(
        default=[],
        description="NAME, NAME=FILE or NAME:LIMIT=FILE; repeatable. corpus, bbq, esbbq, crows_pairs, "
        "winogender, wikitext, hellaswag, arc, mmlu, or any likelihood task of lm-eval.",
    )
    limit: int | None = Field(
        default=None, ge=1, description="Sample about this many rows per benchmark and category."
    )
    controls: int = Field(default=5, ge=0, le=100, description="Random neuron sets to compare with.")


class Access(Options):
    """How to reach the model."""

    revision: str | None = Field(default=None, description="Branch, tag or commit of a Hub model.")
    base: Location | None = Field(
        default=None,
        description="A plan's base model or adapter, checked by hash; for an adapter, the model under it.",
    )
    token: str | Literal[False] | None = Field(
        default=None, repr=False, exclude=True, description="None: your own login. False: anonymous."
    )
    hub_cache: Path | None = Field(default=None, description="Folder for downloads. Default: the Hub cache.")


class Runtime(Options):
    """How to run the model."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="auto: bfloat16 on CUDA; elsewhere float32 if it fits in memory."
    )
    device_map: str | None = Field(
        default=None, description="A device (cpu, cuda:0, mps) or an accelerate strategy (auto, balanced)."
    )
    max_memory: str | None = Field(
        default=None, description="Caps on weights, as cpu=8GiB or 0=20GiB,cpu=60GiB; the rest is offloaded."
    )
    batch_tokens: int | None = Field(default=None, ge=1, le=65_536, description="Tokens per forward pass.")
    trust_remote_code: bool = Field(default=False, description="Run code that ships with the model.")
    cache: bool = Field(default=True, description="Reuse scores, likelihoods and interrupted searches.")
    cache_dir: Path | None = Field(default=None, description="Where those are kept, and offloaded weights.")
