"""The replacements for torch's generators, op namespaces, autograd engine and default compiler."""

from __future__ import annotations

from typing import Any

import torch

from npujax.backend import devices, generator, lifecycle, private, timelines
from npujax.compile import backend
from npujax.npu import streams
from npujax.patches.patching import Original
from npujax.runtime.interrupts import Deferred


def make_generator(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if cls is not torch.Generator:
        return type.__call__(cls, *args, **kwargs)
    device = args[0] if args else kwargs.get("device")
    if device is None or torch.device(device).type not in devices.TYPES:
        return type.__call__(private.Generator, *args, **kwargs)
    return generator.Generator(devices.index_of(device))


def generator_class(owner: Any, name: str) -> type:
    """torch's class is immutable. Some releases give it a metaclass that is not, and the others get a stand-in."""
    native, meta = private.Generator, type(private.Generator)
    if meta is not type:
        meta.__call__ = make_generator  # type: ignore[assignment]
        return native

    class StandIn(type):
        __call__ = make_generator

        def __instancecheck__(cls, x: object) -> bool:
            return isinstance(x, native) if cls is torch.Generator else super().__instancecheck__(x)

    return StandIn(name, (native,), {"__module__": "torch"})


def generic_class(owner: Any, name: str) -> type:
    """A stand-in for `torch.Stream` or `torch.Event`, which makes the npu's when it is asked for an npu."""
    native = getattr(owner, name)

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not generic:
                return super().__call__(*args, **kwargs)
            made = native(*args, **kwargs)
            return streams.for_generic(made, args, kwargs) if made.device.type == "npu" else made

        def __instancecheck__(cls, x: object) -> bool:
            return isinstance(x, native) if cls is generic else super().__instancecheck__(x)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, native) if cls is generic else super().__subclasscheck__(other)

    generic = StandIn(name, (native,), {"__module__": "torch", "__doc__": native.__doc__})
    return generic


class LoadingNamespace(type(torch.ops.aten)):  # type: ignore[misc]
    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            lifecycle.loaded.reach()
        return super().__getattr__(name)


def backward(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A Ctrl-C waits for the pass to finish, so that it leaves no gradient half summed."""
    with Deferred(), torch.autograd.set_multithreading_enabled(False), timelines.following_backward():
        return original(*args, **kwargs)


def default_compiler(original: Original, self: Any, module: Any, inputs: Any, **kwargs: Any) -> Any:
    if backend.uses_npu(module):
        return backend.backend(module, inputs)
    return original(self, module, inputs, **kwargs)
