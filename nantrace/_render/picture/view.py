"""Chooses the boxes of the graph. The module tree is opened down to the riskiest layer, and folded elsewhere."""

import itertools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from ..._data.diagnosis import Diagnosis, Module, is_bad
from ..._data.formats import number, percent
from ..style import HARMED, is_comparison, range_text, severity, size_of
from .order import in_drawing_order


@dataclass
class Box:
    """One node: a module, a folded run of sibling modules, or a piece of code that is no module."""

    title: str
    kind: str
    figures: str
    risk: str
    frame: int | None
    members: list[str] = field(default_factory=list)
    folded: bool = False
    bad_activation: bool = False
    bad_gradient: bool = False


@dataclass
class Frame:
    """An opened module, drawn around its children."""

    name: str
    type: str
    parent: int | None

    @property
    def title(self) -> str:
        return f"{self.name}  ({self.type})"


@dataclass
class GraphView:
    boxes: list[Box]
    frames: list[Frame]
    box_of: dict[str, int]  # every module that is not opened, by name
    origin_box: int | None  # if the origin is a box of its own rather than a module's
    span: range | None = None  # the part of the flow that concerns it, if not all


class Tree:
    def __init__(self, diagnosis: Diagnosis) -> None:
        self.modules = {module.name: module for module in in_drawing_order(diagnosis)}
        self.children: dict[str | None, list[str]] = {}
        for module in self.modules.values():
            self.children.setdefault(module.parent, []).append(module.name)

    def below(self, names: list[str]) -> list[Module]:
        """Returns these modules and all the modules inside them."""
        found = list(names)
        for name in found:
            found.extend(self.children.get(name, ()))
        return [self.modules[name] for name in found]

    def in_order_of_return(self) -> list[str]:
        """Lists each module after all the modules inside it."""
        stack, last_first = list(self.children.get(None, [])), []
        while stack:
            last_first.append(name := stack.pop())
            stack += self.children.get(name, [])
        return last_first[::-1]

    def largest_inside(self, key: Callable[[Module], Any]) -> dict[str, Module]:
        """Finds, for each module, the one with the largest key among it and all inside it. A tie goes to the inner."""
        found: dict[str, Module] = {}
        for name in self.in_order_of_return():
            found[name] = max([*(found[child] for child in self.children.get(name, ())), self.modules[name]], key=key)
        return found

    def path_to(self, name: str | None) -> list[str]:
        path = []
        while name is not None:
            path.append(name)
            name = self.modules[name].parent
        return path[::-1]


def riskiest(diagnosis: Diagnosis) -> list[Module]:
    """Sorts the modules by risk, then by peak or error. A layer comes before a parent that has the same value."""
    parents = {module.parent for module in diagnosis.modules}

    def rank(module: Module) -> tuple[int, float, bool]:
        risk = module.layer.risk
        seriousness = 0 if risk == "downstream" else severity(risk)
        return -seriousness, -size_of(diagnosis, module), module.name in parents

    return sorted(diagnosis.modules, key=rank)


def is_in_one_place(diagnosis: Diagnosis) -> bool:
    """Says whether the report has an origin in one place. An error that is spread over the model has none."""
    origin = diagnosis.origin
    return origin is not None and not (is_comparison(diagnosis) and origin.module is None and origin.op is None)


def is_outside(diagnosis: Diagnosis) -> bool:
    """Says whether the origin lies outside every layer."""
    in_a_layer = any(module.layer.risk == "origin" for module in diagnosis.modules)
    is_input = diagnosis.origin is not None and diagnosis.origin.phase == "input"
    return is_in_one_place(diagnosis) and (is_input or not in_a_layer)


def build_view(diagnosis: Diagnosis, breadth: int, depth: int, without: Collection[str] = ()) -> GraphView:
    """Opens at most `depth` levels, with at most about `breadth` boxes on each."""
    tree, view, outside = Tree(diagnosis), GraphView([], [], {}, None), is_outside(diagnosis)
    focus = _focus(diagnosis, tree)
    path, opened = tree.path_to(focus), _opened(diagnosis, tree, focus)
    framed = opened[-depth:]  # in a very deep tree the outer levels share one frame
    levels = [(None, _top_level(tree, opened, framed)), *((name, tree.children[name]) for name in framed)]
    frame: int | None = None
    for above, (level, names) in zip([None, None, *framed], levels):
        if level:
            view.frames.append(Frame(relative(level, above), tree.modules[level].type, frame))
            frame = len(view.frames) - 1
        for group in fold(tree, [name for name in names if name not in without], set(path), breadth):
            if group[0] not in opened:
                inside = tree.below(group)
                view.box_of.update({module.name: len(view.boxes) for module in inside})
                view.boxes.append(box_for(tree, group, inside, level, frame, diagnosis))
    if outside or (focus in opened and tree.modules[focus].layer.risk == "origin"):
        view.origin_box = len(view.boxes)
        view.boxes.append(code_box(diagnosis, tree, None if outside else frame))
    return view


def _focus(diagnosis: Diagnosis, tree: Tree) -> str | None:
    """Returns the module that the tree is opened down to."""
    if tree.modules and not is_outside(diagnosis):
        return riskiest(diagnosis)[0].name
    return "" if "" in tree.modules else None


def _opened(diagnosis: Diagnosis, tree: Tree, focus: str | None) -> list[str]:
    """Returns the modules whose children are shown, the outermost first."""
    opened = [name for name in tree.path_to(focus) if name in tree.children]
    if not is_in_one_place(diagnosis) and focus in opened and len(opened) > 1:
        opened.pop()
    if len(opened) == 1 and len(beside := tree.children[opened[0]]) == 2:  # a head beside its whole backbone
        opened += [name for name in beside if name in tree.children and focus in beside and name != focus]
    return opened


def _top_level(tree: Tree, opened: list[str], framed: list[str]) -> list[str]:
    """Returns the roots and the children of the opened modules that get no frame, in order of first call."""
    unframed = [name for name in opened if name not in framed]
    loose = {name for level in (None, *unframed) for name in tree.children.get(level, ())}
    return [name for name in tree.modules if name in loose and name not in unframed]


def relative(name: str, parent: str | None) -> str:
    """Removes the parent's name from a name, unless only a number would be left."""
    rest = name.removeprefix(f"{parent}.") if parent else name
    parts = name.split(".")
    named = max((at for at, part in enumerate(parts) if not part.isdigit()), default=0)
    return ".".join(parts[named:]) if rest.isdigit() else rest


def _stem(name: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(.*?)([0-9]{1,9})", name, re.DOTALL)
    return (match[1], int(match[2])) if match else (name, None)


def fold(tree: Tree, names: list[str], path: set[str], breadth: int) -> list[list[str]]:
    """Groups similar neighbouring blocks. If there are still too many groups, it merges those far from the path."""
    crowded = len(names) > breadth

    def likeness(name: str) -> object:
        stem, index = _stem(name)
        alone = name in path or index is None or not (crowded or name in tree.children)
        return name if alone else (stem, tree.modules[name].type)

    groups = []
    for _, run in itertools.groupby(names, likeness):
        members = list(run)
        groups += [members] if len(members) > 2 or crowded else [[name] for name in members]
    if len(groups) <= breadth:
        return groups
    centre = next((at for at, group in enumerate(groups) if group[0] in path), None)
    if centre is None:
        return merge(groups, breadth)
    before, after = groups[:centre], groups[centre + 1 :]
    most_before = max(min(len(before), max((breadth - 1) // 2, breadth - 1 - len(after))), 1)
    before = [group[::-1] for group in merge([g[::-1] for g in before[::-1]], most_before, True)][::-1]
    return [*before, groups[centre], *merge(after, max(breadth - 1 - len(before), 1), True)]


def merge(groups: list[list[str]], most: int, keep_first: bool = False) -> list[list[str]]:
    if len(groups) <= most:
        return groups
    kept = most // 2 if keep_first else 0
    rest, parts = groups[kept:], most - kept
    cuts = [len(rest) * part // parts for part in range(parts + 1)]
    return groups[:kept] + [[name for group in rest[a:b] for name in group] for a, b in itertools.pairwise(cuts)]


def group_title(names: list[str]) -> str:
    if len(names) == 1:
        return names[0] or "(model)"
    stems, indices = zip(*map(_stem, names))
    if len(set(stems)) == 1 and None not in indices and max(indices) - min(indices) == len(names) - 1:
        return f"{stems[0]}{min(indices)}–{max(indices)}"
    return f"{names[0] or '(model)'} … {names[-1]}"


def box_for(
    tree: Tree, group: list[str], inside: list[Module], level: str | None, frame: int | None, diagnosis: Diagnosis
) -> Box:
    first, risk = tree.modules[group[0]], max((module.layer.risk for module in inside), key=severity)
    kind = _kind([tree.modules[name] for name in group])
    title = group_title([relative(name, level) for name in group])
    if (origin := diagnosis.origin) and len(group) == 1 and first.layer.risk == "origin":
        title = (origin.module if (origin.module or "").startswith(first.name) else first.name) or "(model)"
        kind = f"{kind}: {_origin_text(diagnosis)}"
    layers = [module.layer for module in inside]
    harm = is_bad(*(layer.activation for layer in layers)), is_bad(*(layer.gradient for layer in layers))
    return Box(title, kind, _figures(inside, risk, diagnosis), risk, frame, group, len(inside) > 1, *harm)


def _kind(group: list[Module]) -> str:
    first = group[0]
    if len(group) == 1:
        if first.harmed_from is not None:
            return f"{first.type}, a later call of {first.layer.calls:,}"
        return f"{first.type}, {first.layer.calls:,} calls" if first.layer.calls > 1 else first.type
    are_alike = all(module.type == first.type for module in group)
    return f"{len(group):,} × {first.type}" if are_alike else f"{len(group):,} modules"


def _figures(inside: list[Module], risk: str, diagnosis: Diagnosis) -> str:
    if is_comparison(diagnosis):
        return _error_figures(inside, risk, diagnosis)
    activations = [module.layer.activation for module in inside]
    activation = number(max((module.highest for module in inside if module.highest is not None), default=None))
    if is_bad(*activations) and risk in ("ok", "non_finite", *HARMED):
        activation = range_text(*activations)
    gradient = range_text(*(r for module in inside for r in (module.layer.gradient, module.layer.parameter_gradient)))
    return f"act {activation} · grad {gradient}"


def _error_figures(inside: list[Module], risk: str, diagnosis: Diagnosis) -> str:
    """Writes a box's error from `compare`. There, a module has a note only if some of its update is lost."""
    lost = next((module.note for module in inside if module.note), None)
    if risk == "origin" and lost:
        return lost
    errors = [module.layer.error for module in inside if module.layer.error is not None]
    own = f"error {'up to ' if len(errors) > 1 else ''}{percent(max(errors, default=None))}"
    if risk == "origin" and diagnosis.error is not None:
        whole = f"the whole gradient is {percent(diagnosis.error)} off"
        return f"{own} · {whole}" if errors else whole
    return f"{own} · update lost" if lost else own


def _origin_text(diagnosis: Diagnosis) -> str:
    origin = diagnosis.origin
    assert origin is not None
    subject = origin.op if origin.phase in ("forward", "backward") else origin.tensor
    text = " ".join(filter(None, (origin.phase, subject)))
    if is_comparison(diagnosis):
        return f"{text}, {origin.cause.replace('_', ' ')}"
    return f"{text} needs {number(origin.magnitude)}" if origin.magnitude else text


def code_box(diagnosis: Diagnosis, tree: Tree, frame: int | None) -> Box:
    origin = diagnosis.origin
    assert origin is not None
    module = tree.modules.get(origin.module) if origin.phase != "input" else None  # type: ignore[arg-type]
    if module is None:
        title = "input" if origin.phase == "input" else origin.module or "loss, or code outside the model"
        title = "another rank" if origin.cause == "other_rank" else title
        figures = (
            _error_figures([], "origin", diagnosis) if is_comparison(diagnosis) else origin.cause.replace("_", " ")
        )
        return Box(title, _origin_text(diagnosis), figures, "origin", None)
    figures = _figures([module], "origin", diagnosis)
    return Box(
        module.name or "(model)", f"{module.type}'s own code: {_origin_text(diagnosis)}", figures, "origin", frame
    )
