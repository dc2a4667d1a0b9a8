"""What makes a process start and run faster."""

import gc
import os
from importlib import import_module
from types import ModuleType

HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
"""Spares torch the page faults of each pass's logits. It is read when torch makes its first tensor."""
QUIET_LIBRARIES = {"TRANSFORMERS_VERBOSITY": "error"}
"""For the processes that are fairprune's own. A program that imports the package keeps its logging."""


def import_quickly(name: str) -> ModuleType:
    """A third of the time that torch and transformers take to import is spent looking for garbage."""
    os.environ.setdefault(HUGE_PAGES, "1")
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(name)
    finally:
        if was_collecting:
            gc.enable()
