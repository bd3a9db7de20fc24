"""Every Python name in docs/reference/policy-api.md exists, with the documented parameters."""

import dataclasses
import inspect
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from coordinator.policies import base
from coordinator.verification.updates import Updates
from fl_core import engine
from fl_core.data.samples import Samples

REFERENCE = (Path(__file__).parents[3] / "docs/reference/policy-api.md").read_text("utf-8")
CPU = torch.device("cpu")
ENGINE = engine.Engine(torch.nn.Linear(2, 2), CPU)
# Code spans that are not names in this interface: commands, settings, values and builtins.
OTHER_NAMES = {
    *("deploy", "coordinator", "torchrun", "guard", "rules.warm_up", "members.forgive_after"),
    *("client", "None", "True", "False", "len", "map", "block.add_"),
}


def list_fields(*classes):
    return SimpleNamespace(**{f.name: None for cls in classes for f in dataclasses.fields(cls)})


# In order of precedence.
NAMESPACES = [
    base.Policy(None),
    base,
    Updates([], 1, CPU),
    ENGINE,
    engine,
    SimpleNamespace(engine=ENGINE, self=base.Policy(None)),
    list_fields(base.Round, base.Judgement, Samples),
    SimpleNamespace(job=None, from_version=None),
]


def resolve_name(name):
    """Return the object that the dotted `name` refers to, or raise LookupError."""
    if name.startswith(("coordinator.", "fl_")):
        return pkgutil.resolve_name(name)
    for value in NAMESPACES:
        try:
            for attribute in name.split("."):
                value = getattr(value, attribute)
        except AttributeError:
            continue
        return value
    raise LookupError(name)


def list_documented_names():
    """Return (name, parameters) for each code span that is a dotted name or a call of one."""
    spans = re.findall(r"`([^`]+)`", REFERENCE)
    matches = (re.fullmatch(r"(?:super\(\)\.)?([A-Za-z_][\w.]*)(\(.*\))?", span) for span in spans)
    return sorted({m.groups("") for m in matches if m and m[1] not in OTHER_NAMES})


@pytest.mark.parametrize(("name", "parameters"), list_documented_names())
def test_a_documented_name_exists_with_its_parameters(name, parameters):
    value = resolve_name(name)
    if parameters:
        documented = re.findall(r"[(,]\s*(\w+)", parameters)
        assert list(inspect.signature(value).parameters)[: len(documented)] == documented
