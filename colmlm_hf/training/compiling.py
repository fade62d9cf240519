"""`torch_compile`, applied to the parts of each layer that gain from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def compiled_layers(model: Any, args: Any) -> Iterator[None]:
    """Compiles each layer's MLP and norms in place, and only for as long as it lasts.

    Compiling the whole model would do nothing under activation checkpointing: attention's shapes change with every
    batch, and a checkpointed layer with a break in its graph runs uncompiled.
    """
    layers = model.model.layers if args.torch_compile else ()
    parts = [part for layer in layers for name, part in layer.named_children() if name != "self_attn"]
    for part in parts:
        part.compile(backend=args.torch_compile_backend, mode=args.torch_compile_mode, dynamic=True)
    try:
        yield
    finally:
        for part in parts:
            part._compiled_call_impl = None
