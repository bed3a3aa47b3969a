"""The counted trip to torch's CPU kernels, for an op that has no other route."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npujax.backend import generator, private, schema
from npujax.backend.private import OpOverload, tree_leaves, tree_map_only
from npujax.dispatch import mutation
from npujax.dispatch.signature import mixed_devices
from npujax.runtime.fallbacks import announce
from npujax.runtime.recorder import recorder


def run_on_cpu(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if recorder.capturing:
        recorder.flush()  # Raises, as any read does.
    parameters = schema.names(op)
    given = original = {**dict(zip(parameters, args)), **kwargs}
    tensors = {
        id(x): (name, x) for name, arg in given.items() for x in tree_leaves(arg) if isinstance(x, Tensor)
    }
    for name, x in tensors.values():
        if x.device.type != "npu" and x.ndim:
            raise mixed_devices(op.name(), name, x)
    announce(op.name(), [x for _, x in tensors.values()])

    device = torch.device("npu", recorder.index)
    with private.below_autograd():
        copies = {key: x.cpu() for key, (_, x) in tensors.items()}
        given = tree_map_only(Tensor, lambda x: copies[id(x)], given)
        if "device" in parameters:
            given["device"] = torch.device("cpu")
        if "generator" in parameters:
            state = generator.draw(given.get("generator"), recorder.index)
            given["generator"] = torch.Generator().manual_seed(hash(state))
        results = op(**given)

        written = [
            x for x in tree_leaves([original.get(name) for name in schema.written(op)]) if x is not None
        ]
        originals = {id(copies[id(x)]): mutation.overwrite(x, copies[id(x)]) for x in written}
        return tree_map_only(
            Tensor, lambda x: originals[id(x)] if id(x) in originals else x.to(device), results
        )
