"""Recovery of an executor's exception from the stack trace that Spark reports."""

import importlib.util
import sys
import traceback

import pytest

from sparkkm.errors import InfeasibleError, InputError, MissingPackageError, unwrap_executor_errors
from sparkkm.spark.bootstrap import create_executor_proxy


def raise_wrapped_error(function):
    """Call `function`, and raise its exception as Spark does: as the text of another one."""
    try:
        function()
    except Exception:
        raise RuntimeError(f"Job aborted:\n{traceback.format_exc()}\n\tat org.apache") from None


@pytest.mark.parametrize("error_type", [InputError, InfeasibleError])
def test_unwrap_executor_errors_with_input_error_restores_type_and_message(error_type):
    def reject_input():
        raise error_type("'x' is null.\nSecond line.")

    with pytest.raises(InputError) as caught, unwrap_executor_errors():
        raise_wrapped_error(reject_input)
    assert caught.type is error_type
    assert str(caught.value) == r"'x' is null.\nSecond line."


def test_unwrap_executor_errors_with_missing_package_names_package(monkeypatch):
    proxy = create_executor_proxy(unwrap_executor_errors)
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "sparkkm.errors")
        patch.setattr(importlib.util, "find_spec", lambda package: package != "numba")
        with pytest.raises(MissingPackageError, match="lacks numba"), unwrap_executor_errors():
            raise_wrapped_error(proxy)


def test_unwrap_executor_errors_with_other_error_leaves_it_unchanged():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"), unwrap_executor_errors():
        raise_wrapped_error(lambda: 1 / 0)
