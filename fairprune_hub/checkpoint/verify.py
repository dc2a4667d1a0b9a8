"""Shows that a checkpoint is what its plan says."""

from fairprune_hub.checkpoint.patch import Patch
from fairprune_hub.checkpoint.source import Checkpoint
from fairprune_hub.errors import FairpruneError, file_errors
from fairprune_hub.plan import Plan
from fairprune_hub.progress import Progress

REMEDY = "Rebuild the model with `fairprune apply`."


def check_patched(pruned: Checkpoint, plan: Plan, base: Checkpoint | None, progress: Progress) -> None:
    """The plan's neurons are zero; with the base at hand, also that no other byte differs."""
    patch = Patch(pruned, plan.neurons)
    if pruned.shards != sorted(plan.base.shards):
        raise FairpruneError(f"The model's shards are not those that its plan lists. {REMEDY}")
    with file_errors("read the model"):
        for number, shard in enumerate(pruned.shards):
            progress("Verifying", number, len(pruned.shards))
            if base and patch.reproduces(base.folder, pruned.folder, shard):
                continue
            if not patch.reproduces(pruned.folder, pruned.folder, shard):
                raise FairpruneError(f"{shard} holds planned neurons that are not zero. {REMEDY}")
            if base:
                raise FairpruneError(f"{shard} differs from the base outside the planned neurons. {REMEDY}")
        for name in sorted({*base.side_files, *pruned.side_files}) if base else ():
            assert base is not None
            ours, theirs = pruned.folder / name, base.folder / name
            if not theirs.exists() and name.upper().startswith(("NOTICE", "LICEN")):
                continue  # added to meet the licence
            if not (ours.is_file() and theirs.is_file() and ours.read_bytes() == theirs.read_bytes()):
                raise FairpruneError(f"{name} is not the same as the base's. {REMEDY}")
    progress("Verifying", len(pruned.shards), len(pruned.shards))
