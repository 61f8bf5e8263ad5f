"""The fused attention kernel and torch.compile, applied to the model for the length of a step."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from model.fast.attention import fused_attend
from model.fast.source_hash import is_unmodified
from training.fast.module_state import override_attribute


class OptimizedLayers:
    def __init__(
        self,
        model: nn.Module,
        *,
        fuse_attention: bool,
        use_compile: bool,
        dynamic_shapes: bool,
        log: Callable[[str], None],
    ) -> None:
        self.attention_layers: dict[Any, Any] = {}  # each fusable layer, and its own `attend`
        if fuse_attention:
            layers = [layer for layer in model.modules() if hasattr(layer, "attend")]
            for layer in layers:
                if is_unmodified(layer.attend):
                    self.attention_layers[layer] = layer.attend
            if len(self.attention_layers) < len(layers):
                log("`attend` is modified, so it runs as written: slower, and in more memory.")

        self.compiled_forwards: dict[nn.Module, Callable[..., Any]] = {}
        if use_compile:
            # torch's compile cache ignores the CPU's instruction set, and code that was cached for
            # AVX-512 gives wrong results when it is rebuilt for AVX2. The tag separates the two.
            torch.compiler.config.cache_key_tag = torch.backends.cpu.get_cpu_capability()
            logging.getLogger("torch._inductor").setLevel(logging.ERROR)
            # All blocks share one compiled graph, which compiles several times faster than the
            # whole model.
            dynamic = None if dynamic_shapes else False
            for block in getattr(model, "blocks", []):
                self.compiled_forwards[block] = torch.compile(block.forward, dynamic=dynamic)

    @contextmanager
    def patch_model(self) -> Iterator[None]:
        """The context must include the backward pass, which reruns checkpointed blocks."""
        with ExitStack() as stack:
            for layer, attend in self.attention_layers.items():
                if layer.attend is attend:  # unless the user's code has replaced it since
                    stack.enter_context(override_attribute(layer, "attend", fused_attend))
            for block, forward in self.compiled_forwards.items():
                stack.enter_context(override_attribute(block, "forward", forward))
            yield
