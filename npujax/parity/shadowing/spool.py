"""Tensors that one run leaves for the next. They wait in a file, so memory does not grow with them."""

from __future__ import annotations

import os
from typing import IO, NamedTuple

import torch
from torch import Tensor


class Ticket(NamedTuple):
    offset: int
    dtype: torch.dtype
    shape: torch.Size


def _bytes(x: Tensor) -> memoryview:
    return x.as_strided([x.numel()], [1]).view(torch.uint8).numpy().data


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def put(self, x: Tensor) -> Ticket:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(_bytes(x.detach().resolve_conj().resolve_neg().contiguous()))
        return Ticket(offset, x.dtype, x.shape)

    def get(self, ticket: Ticket) -> Tensor:
        x = torch.empty(ticket.shape, dtype=ticket.dtype, device="cpu")
        self._file.seek(ticket.offset)
        self._file.readinto(_bytes(x))  # type: ignore[attr-defined]
        return x
