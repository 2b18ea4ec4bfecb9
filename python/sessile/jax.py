"""Sessile as a platform of JAX. Choose it with JAX_PLATFORMS=sessile."""

import functools
import re
from typing import Any

from sessile import _native
from sessile._compile import compile_recipe
from sessile._error import Error
from sessile._messages import register_lowerings
from sessile._model import Target, check_target, check_threads, warn_if_all_on_host
from sessile._recipe import Recipe
from sessile._source import read_text

__all__ = ["configure"]

_options: dict[str, Any] = {}


def configure(
    target: Target = "cpu", threads: int | None = None, *, tf32: bool = False, bf16: bool = False
) -> None:
    """Choose what JAX's programs are compiled for. The arguments are those of `sessile.compile`.

    Functions that were compiled before are compiled again. Arrays stay valid.
    """
    import jax

    check_target(target)
    check_threads(threads)
    _options.update(target=target, threads=threads, tf32=tf32, bf16=bf16)
    jax.clear_caches()


@functools.cache
def initialize() -> None:
    """JAX calls this when it finds the plugin's entry point."""
    from jax._src import xla_bridge
    from jax._src.interpreters import mlir
    from jaxlib.mlir.dialects import stablehlo

    # JAX has no public way to say that a platform can take donations, or needs no warning.
    mlir._platforms_with_donation.append("sessile")
    xla_bridge._nonexperimental_plugins.add("sessile")
    version = [int(part) for part in stablehlo.get_current_version().split(".")]
    plugin = _native.start_pjrt_plugin(_compile, version)
    # The CPU's priority is zero, so Sessile is never the default.
    xla_bridge.register_plugin("sessile", priority=-100, c_api=plugin)
    register_lowerings()


def _compile(bytecode: bytes) -> tuple[_native.Model, str, list[int], list[int]]:
    from jax._src.interpreters import mlir
    from jaxlib.mlir.dialects import stablehlo

    with mlir.make_ir_context() as context:
        module = stablehlo.deserialize_portable_artifact(context, bytecode)
        text = module.operation.get_asm(binary=True, print_generic_op_form=True)
    for axes in re.findall(rb'mhlo\.layout_mode = "\{([^"]*)\}"', text):
        if axes and axes.split(b",") != [b"%d" % axis for axis in range(axes.count(b","), -1, -1)]:
            raise Error("only row-major layouts are supported")
    graph, source, entry = read_text(text, is_for_xla=True)
    inputs = graph.inputs()
    options = {**_options, "donate": [inputs[position][0] for position in entry.donated]}
    model = compile_recipe(Recipe(source), graph, options)
    warn_if_all_on_host(model)
    return model._compiled, *entry
