"""Between a list of npu tensors and one host buffer that holds their bytes, one tensor after another."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from npujax.runtime.recorder import recorder
from npujax.tensor.dtypes import to_numpy
from npujax.tensor.storage import read, with_layout, write


def buffer(nbytes: int) -> Tensor:
    with torch.inference_mode(False):  # Another thread may write to it.
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def sizes(tensors: Sequence[Tensor]) -> list[int]:
    return [x.nbytes for x in tensors]


def _arrays(staged: Tensor, tensors: Sequence[Tensor]) -> list[np.ndarray]:
    parts = staged.split(sizes(tensors))
    return [part.numpy().view(to_numpy(x.dtype)).reshape(tuple(x.shape)) for part, x in zip(parts, tensors)]


def stage(tensors: Sequence[Tensor]) -> Tensor:
    """Runs what is pending. The buffer holds logical values, whatever the tensors' formats."""
    staged = buffer(sum(sizes(tensors)))
    if not tensors:
        recorder.flush()
        return staged
    with recorder.on(tensors[0].device.index):
        values = [with_layout(read(x), None) for x in tensors]
        recorder.flush(*values)
        for array, value in zip(_arrays(staged, tensors), values):
            np.copyto(array, np.asarray(recorder.fetch(value)))
    return staged


def deliver(staged: Tensor, tensors: Sequence[Tensor]) -> None:
    """The device may take over the buffer."""
    if tensors:
        with recorder.on(tensors[0].device.index):
            for array, x in zip(_arrays(staged, tensors), tensors):
                write(x, recorder.upload(array))
            recorder.step()
