"""Zeroes neurons in a stream of a shard's bytes, so that writing needs no model in memory."""

import math
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fairprune_hub.checkpoint.headers import FLOAT_BYTES, TensorInfo
from fairprune_hub.checkpoint.source import Checkpoint
from fairprune_hub.plan import Neuron
from fairprune_hub.progress import Progress

# Small enough to stay in the processor's cache between the read and the write.
CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Stripes:
    """`count` runs of `length` bytes, `stride` apart: a row is one run, and a column one run per row."""

    start: int
    length: int
    stride: int
    count: int

    @property
    def end(self) -> int:
        return self.start + (self.count - 1) * self.stride + self.length

    def zero(self, chunk: np.ndarray, chunk_start: int) -> None:
        start = self.start - chunk_start
        first = max(0, (-start - self.length) // self.stride + 1)
        last = min(self.count - 1, (len(chunk) - 1 - start) // self.stride)
        if first > last:
            return
        for run in {first, last}:  # Only these two can be cut by the chunk's edges.
            begin = start + run * self.stride
            chunk[max(begin, 0) : begin + self.length] = 0
        inner = chunk[start + (first + 1) * self.stride : max(start + last * self.stride, 0)]
        inner.reshape(-1, self.stride)[:, : self.length] = 0


class Patch:
    """The bytes that a set of neurons owns in a checkpoint."""

    def __init__(self, checkpoint: Checkpoint, neurons: Iterable[Neuron]) -> None:
        self._by_chunk: dict[tuple[str, int], list[Stripes]] = defaultdict(list)
        for neuron in neurons:
            checkpoint.layout.number(neuron)  # refuses one that is out of range
            mlp = checkpoint.layout.layers[neuron.layer].mlp(neuron.expert)
            for part in (*mlp.inputs, *mlp.biases, mlp.output):
                tensor = checkpoint.tensors[part.tensor]
                for entry in part.entries(neuron.index):
                    stripes = _stripes(tensor, part.axis, entry, neuron.expert if mlp.stacked else None)
                    for chunk in range(stripes.start // CHUNK_BYTES, (stripes.end - 1) // CHUNK_BYTES + 1):
                        self._by_chunk[tensor.shard, chunk].append(stripes)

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
            for number, chunk in enumerate(patch.chunks(checkpoint.folder, shard)):
                done += file.write(chunk.data)
                if number % 64 == 0 or done == total:
                    progress("Writing weights", done, total)


def copy_side_files(checkpoint: Checkpoint, out: Path) -> None:
    # config.json goes last: a folder without it does not load, so a killed run leaves no half model.
    for name in sorted(checkpoint.side_files, key=lambda name: name == "config.json"):
        (out / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(checkpoint.folder / name, out / name)


def _stripes(tensor: TensorInfo, axis: int, entry: int, expert: int | None) -> Stripes:
    item = FLOAT_BYTES[tensor.dtype]
    shape = tensor.shape if expert is None else tensor.shape[1:]
    start = tensor.start + (expert or 0) * math.prod(shape) * item
    axis %= len(shape)
    length = math.prod(shape[axis + 1 :]) * item
    return Stripes(start + entry * length, length, shape[axis] * length, math.prod(shape[:axis]))
