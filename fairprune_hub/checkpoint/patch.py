"""Zeroes neurons in a stream of a shard's bytes, so that writing needs no model in memory."""

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fairprune_hub.checkpoint.headers import FLOAT_BYTES, TensorInfo
from fairprune_hub.checkpoint.source import Checkpoint
from fairprune_hub.plan import Neuron
from fairprune_hub.progress import Progress

# Small enough to stay in the processor's cache between the read and the write.
CHUNK_BYTES = 2**18


@dataclass(frozen=True)
class Stripes:
    """In each of `count` periods of `stride` bytes from `start`, the runs of `length` bytes numbered `entries`.

    A matrix's columns are short runs in a period per row; its rows are long runs in a single period.
    """

    start: int
    length: int
    stride: int
    count: int
    entries: tuple[int, ...] = ()

    @property
    def chunks(self) -> range:
        first = self.start + min(self.entries) * self.length
        end = self.start + (self.count - 1) * self.stride + (max(self.entries) + 1) * self.length
        return range(first // CHUNK_BYTES, (end - 1) // CHUNK_BYTES + 1)

    def zero(self, chunk: np.ndarray, chunk_start: int) -> None:
        start = self.start - chunk_start
        periods = np.arange(max(0, -start // self.stride), min(self.count, (len(chunk) - start) // self.stride + 1))
        runs = start + periods[:, None] * self.stride + np.array(self.entries) * self.length
        places = runs.reshape(-1, 1) + np.arange(self.length)
        chunk[places[(places >= 0) & (places < len(chunk))]] = 0


class Patch:
    """The bytes that a set of neurons owns in a checkpoint."""

    def __init__(self, checkpoint: Checkpoint, neurons: Iterable[Neuron]) -> None:
        owned: dict[tuple[str, Stripes], list[int]] = defaultdict(list)
        for neuron in neurons:
            checkpoint.layout.number(neuron)  # refuses one that is out of range
            mlp = checkpoint.layout.layers[neuron.layer].mlp(neuron.expert)
            for part in (*mlp.inputs, *mlp.biases, mlp.output):
                tensor = checkpoint.tensors[part.tensor]
                pattern = _pattern(tensor, part.axis, neuron.expert if mlp.stacked else None)
                owned[tensor.shard, pattern] += part.entries(neuron.index)
        self._by_chunk: dict[tuple[str, int], list[Stripes]] = defaultdict(list)
        for (shard, pattern), entries in owned.items():
            # Columns all cross the same chunks, so they go together. Each row has chunks of its own.
            for group in [entries] if pattern.count > 1 else [[entry] for entry in entries]:
                stripes = replace(pattern, entries=tuple(group))
                for chunk in stripes.chunks:
                    self._by_chunk[shard, chunk].append(stripes)

    def chunks(self, folder: Path, shard: str) -> Iterator[np.ndarray]:
        """The shard as it is after the patch. Each chunk is valid until the next is read."""
        for number, chunk in enumerate(read_chunks(folder / shard)):
            for stripes in self._by_chunk.get((shard, number), ()):
                stripes.zero(chunk, number * CHUNK_BYTES)
            yield chunk

    def reproduces(self, source: Path, patched: Path, shard: str) -> bool:
        """Whether patching the shard in `source` gives exactly the one in `patched`."""
        if (source / shard).stat().st_size != (patched / shard).stat().st_size:
            return False
        return all(map(np.array_equal, self.chunks(source, shard), read_chunks(patched / shard)))


def read_chunks(path: Path) -> Iterator[np.ndarray]:
    buffer = np.empty(CHUNK_BYTES, np.uint8)
    with path.open("rb") as file:
        while size := file.readinto(buffer.data):
            yield buffer[:size]


def write_weights(checkpoint: Checkpoint, patch: Patch, out: Path, progress: Progress) -> None:
    total = sum((checkpoint.folder / shard).stat().st_size for shard in checkpoint.shards)
    done = 0
    for shard in checkpoint.shards:
        with (out / shard).open("xb") as file:
            if hasattr(os, "posix_fallocate"):  # Reserved at once, the file is written a quarter faster.
                with suppress(OSError):  # If it matters, the writes will fail too.
                    os.posix_fallocate(file.fileno(), 0, (checkpoint.folder / shard).stat().st_size)
            for number, chunk in enumerate(patch.chunks(checkpoint.folder, shard)):
                done += file.write(chunk.data)
                if number % 256 == 0 or done == total:
                    progress("Writing weights", done, total)


def copy_side_files(checkpoint: Checkpoint, out: Path) -> None:
    # config.json goes last: a folder without it does not load, so a killed run leaves no half model.
    for name in sorted(checkpoint.side_files, key=lambda name: name == "config.json"):
        (out / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(checkpoint.folder / name, out / name)


def _pattern(tensor: TensorInfo, axis: int, expert: int | None) -> Stripes:
    item = FLOAT_BYTES[tensor.dtype]
    shape = tensor.shape if expert is None else tensor.shape[1:]
    start = tensor.start + (expert or 0) * math.prod(shape) * item
    axis %= len(shape)
    length = math.prod(shape[axis + 1 :]) * item
    return Stripes(start, length, shape[axis] * length, math.prod(shape[:axis]))
