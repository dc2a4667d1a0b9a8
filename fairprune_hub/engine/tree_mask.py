"""A tree's attention mask that lets a CPU skip the parts which it hides.

A pass holds many short texts, so most of its mask is blank, yet the fused kernel computes all of it. This mask acts
as a plain tensor, except that the kernel runs on each band of rows with only the columns that the band sees.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

LEAST_ROWS, MOST_ROWS = 24, 40


class Band(NamedTuple):
    rows: slice
    columns: slice | Tensor
    mask: Tensor


def attention_mask(visible: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`visible` says which slots each new token attends to."""
    mask = torch.zeros(visible.shape, dtype=dtype).masked_fill_(torch.from_numpy(~visible), torch.finfo(dtype).min)
    # For a single token, transformers may put the query's heads where its rows would be.
    if device.type != "cpu" or len(visible) == 1:
        return mask[None, None].to(device)
    return TreeMask.of(mask[None, None], visible)


def _bands(mask: Tensor, visible: np.ndarray) -> Iterator[Band]:
    """A band ends where a new text starts, if it can."""
    starts, is_first_token = [0], visible.sum(1) == 1
    for row in range(len(visible)):
        if row - starts[-1] >= (LEAST_ROWS if is_first_token[row] else MOST_ROWS):
            starts.append(row)
    for rows in map(slice, starts, [*starts[1:], len(visible)]):
        seen = np.flatnonzero(visible[rows].any(0))
        is_dense = len(seen) > 0.9 * (seen[-1] + 1 - seen[0])  # A slice needs no copy.
        columns = slice(int(seen[0]), int(seen[-1]) + 1) if is_dense else torch.from_numpy(seen)
        yield Band(rows, columns, mask[..., rows, columns])


class TreeMask(Tensor):
    plain: Tensor
    bands: list[Band]

    @classmethod
    def of(cls, plain: Tensor, visible: np.ndarray) -> "TreeMask":
        mask = plain.as_subclass(cls)
        mask.plain, mask.bands = plain, list(_bands(plain, visible))
        return mask

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is not scaled_dot_product_attention or len(args) != 3 or kwargs.get("is_causal"):
            return func(*_unwrapped(args), **{name: _unwrapped(value) for name, value in kwargs.items()})
        (query, key, value), mask = args, kwargs.pop("attn_mask")
        parts = [
            func(
                query[..., band.rows, :], _take(key, band.columns), _take(value, band.columns), band.mask, **kwargs
            )
            for band in mask.bands
        ]
        return torch.cat(parts, -2)


def _take(states: Tensor, columns: slice | Tensor) -> Tensor:
    return states[..., columns, :] if isinstance(columns, slice) else states.index_select(-2, columns)


def _unwrapped(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unwrapped, value))
    return value.plain if isinstance(value, TreeMask) else value
