"""`help()` is enough: each public name explains its arguments and fields, and has an example that works."""

import dataclasses
import doctest
import importlib.util
import inspect
import operator
import re
import tempfile

import pytest

import nantrace

CALLBACKS = ["lightning.NanTraceCallback", "transformers.NanTraceCallback"]
NAMES = [*nantrace.__all__, "Report.save", *CALLBACKS]


def public(name):
    if name in CALLBACKS:
        pytest.importorskip(name.partition(".")[0])
    return operator.attrgetter(name)(nantrace)


def explained_under(heading, thing):
    """The names that begin the entries of that section of its docstring."""
    section = re.search(rf"(?m)^{heading}:\n((?: +.*\n?)+)", inspect.getdoc(thing))
    return re.findall(r"(?m)^    (\w[\w., ]*): \S", section[1]) if section else []


@pytest.mark.parametrize("name", NAMES)
def test_it_has_an_example_that_works(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if name == "transformers.NanTraceCallback" and importlib.util.find_spec("deepspeed"):
        importlib.import_module("deepspeed")  # the Trainer imports it, and that prints a line
    test = doctest.DocTestParser().get_doctest(public(name).__doc__ or "", {}, name, None, 0)
    assert any(example.want for example in test.examples), f"{name} needs an example that shows a result"
    complaints = []
    doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=complaints.append)
    assert not complaints, "".join(complaints)


@pytest.mark.parametrize("name", NAMES)
def test_its_arguments_and_fields_are_explained(name):
    thing = public(name)
    if dataclasses.is_dataclass(thing):
        fields = [field.name for field in dataclasses.fields(thing) if not field.name.startswith("_")]
        assert explained_under("Attributes", thing) == fields
    elif thing is nantrace.NonFiniteError:
        assert explained_under("Attributes", thing) == ["report"]
    elif thing in (nantrace.Report, nantrace.Run):
        members = [member for member in vars(thing) if not member.startswith("_")]
        assert [member for member in members if not getattr(thing, member).__doc__] == []
    else:
        signature = inspect.signature(thing)
        assert explained_under("Args", thing) == [each for each in signature.parameters if each != "self"]
        assert explained_under("Raises", thing)
        if inspect.isfunction(thing) and signature.return_annotation not in (None, "None"):
            assert "\nReturns:\n" in inspect.getdoc(thing)
