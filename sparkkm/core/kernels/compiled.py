"""The decorators that compile kernels with Numba.

Compiled code is cached by the content of the modules that import this one. A kernel may use
constants only from those modules and from `tolerances`, which a test checks.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core.compiler_lock import global_compiler_lock

from sparkkm.core.kernels.cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile `function` with strict floating point, so that every operation rounds as written."""
    return _create_dispatcher(function, fastmath=False)


def reordering_kernel(function: Function) -> Function:
    """Compile `function`, letting its sums be reordered for SIMD. NaN and infinity still work."""
    return _create_dispatcher(function, fastmath={"reassoc", "contract"})


def _create_dispatcher(function: Function, fastmath: bool | set[str]) -> Function:
    """Return a Numba dispatcher for `function` that releases the GIL and uses `KernelCache`."""
    # No kernel is passed as a function pointer, so none needs the time to compile a C wrapper.
    dispatcher = numba.njit(
        nogil=True, error_model="numpy", fastmath=fastmath, no_cfunc_wrapper=True
    )(function)
    if numba.config.DISABLE_JIT:
        return function
    cache = KernelCache(function)
    load_or_compile = dispatcher.compile

    def compile_under_lock(signature: Any) -> Any:
        # Numba's own lock comes first, so that only one thread of a process holds file locks.
        with global_compiler_lock, cache.lock_overload(signature):
            return load_or_compile(signature)

    dispatcher._cache = cache
    dispatcher.compile = compile_under_lock
    return cast(Function, dispatcher)
