"""Attaches nantrace to each Python process that a checked script starts. Any version of Python may run this file."""

import os
import sys


def _follow(package):  # type: (str) -> None
    import importlib.util

    spec = importlib.util.spec_from_file_location("nantrace", os.path.join(package, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["nantrace"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    importlib.import_module("nantrace._run.process").follow_as_a_child()


def _main():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # the one that this stands in front of
    except ImportError:
        sys.modules["sitecustomize"] = ours
    if "NANTRACE_RUN" not in os.environ:
        return
    if sys.version_info[:2] < (3, 10):  # noqa: UP036
        sys.stderr.write("nantrace: " + sys.executable + " is older than Python 3.10, so it is not checked.\n")
    else:
        _follow(os.path.dirname(os.path.dirname(here)))


_main()
