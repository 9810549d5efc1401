"""Turns a Record into Findings, with pure functions."""

from .._data.findings import Findings, Gap
from .._data.record import Record
from .blame import Blame
from .damage import find_damage
from .graph import build_graph
from .hazards import find_hazards
from .onset import History
from .origin import find_culprits
from .risk import judge_layers
from .scale import find_safe_scale

__all__ = ["History", "analyse", "build_graph", "without_read_outs"]


def analyse(record: Record) -> Findings:
    blame = Blame(record)
    culprits = find_culprits(record, blame)
    modules = judge_layers(record, blame, culprits)
    scale = find_safe_scale(record, culprits)
    damage = find_damage(record, blame, culprits, modules) if culprits else None
    bystander = analyse(record._replace(raised=False)).origin if record.raised and not culprits else None
    return Findings(
        record, culprits, damage, _gap(record), modules, scale, find_hazards(record, blame, scale), bystander
    )


def without_read_outs(record: Record) -> Record:
    """Returns the record without its metrics, because a validation metric is not part of the training step."""
    return record._replace(bad_tensors=tuple(each for each in record.bad_tensors if each.label.role != "metric"))


def _gap(record: Record) -> Gap | None:
    if record.cut_short:
        return "cut short"
    if not (record.layers or (record.any_model and record.passes) or record.compiled):
        return "never ran"
    if record.unseen:
        return "unseen"
    return "eager" if record.eager else None
