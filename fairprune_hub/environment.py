"""Settings for the processes that are fairprune's own. A program that imports the package keeps its own."""

PROCESS_DEFAULTS = {
    "TRANSFORMERS_VERBOSITY": "error",
    # Huge pages spare torch the page faults of each pass's logits.
    "THP_MEM_ALLOC_ENABLE": "1",
}
