"""Defines the result of the analysis: everything that a report prints, draws and saves."""

from dataclasses import KW_ONLY, dataclass, field

from .formats import for_the_console
from .history import LayerHistory
from .record import Flow
from .verdict import Row, Text

# The causes of a result that is undefined in any format. A guard may fix these.
UNDEFINED = ("division_by_zero", "domain", "empty_reduction", "inf_arithmetic", "masked_row")


@dataclass(frozen=True)
class Origin:
    """Where the earliest harmful inf or NaN was born, or precision was lost, and why.

    Attributes:
        phase: "input", "parameter" (it was stored before the step), "forward", "backward" or "optimizer".
        module: Its name in the model: "" for the model's own code, None for code outside the model.
        op: The ATen op, such as "addmm". In a backward pass, the forward op whose gradient it was. None if unknown.
        cause: Such as "overflow" or "division_by_zero". Later releases may add values.
        tensor: The input, parameter, buffer or gradient, where it was born in a named one.
        call: Which call of the module it was, counting from 0.
        file: The source file that called the op.
        line: The line in that file.
        magnitude: For an overflow, the value that did not fit.
        samples: The rows of the batch in which it was born, if only some.
        stack: The file, line and function of each frame that led there, the outermost first.

    Example:
        >>> import nantrace, torch
        >>> model = torch.nn.Linear(2, 1)
        >>> with nantrace.trace(model) as report:
        ...     model(torch.tensor([[1.0, 2.0], [3.0, -4.0]]).sqrt()).sum().backward()
        >>> report.origin.op, report.origin.cause, report.origin.module
        ('sqrt', 'domain', None)
    """

    phase: str
    module: str | None
    op: str | None
    cause: str
    tensor: str | None = None
    call: int | None = None
    file: str | None = None
    line: int | None = None
    magnitude: float | None = None
    _: KW_ONLY
    samples: tuple[int, ...] | None = field(default=None, compare=False)
    stack: tuple[tuple[str, int, str], ...] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True)
class Range:
    """The values of one or more tensors.

    Attributes:
        min: The smallest finite value, or None if none is finite.
        max: The largest finite value, or None.
        nans: How many are NaN.
        infs: How many are infinite, of either sign.
        dtype: A name, such as "float16". If there are several, it is the narrowest.

    Example:
        >>> import nantrace, torch
        >>> model = torch.nn.ReLU()
        >>> with nantrace.trace(model) as report:
        ...     _ = model(torch.tensor([-1.0, 2.0, torch.inf]))
        >>> report.layers[""].activation
        Range(min=0.0, max=2.0, nans=0, infs=1, dtype='float32')
    """

    min: float | None
    max: float | None
    nans: int
    infs: int
    dtype: str


@dataclass(frozen=True)
class Layer:
    """One module, over all its calls. Gradients are as the hardware saw them, so scaled.

    Attributes:
        calls: How often it was called.
        risk: Such as "ok", "near" the format's limit, "over" it, "origin" or "downstream" of one.
        activation: Its outputs, or None if it has no float ones.
        gradient: The gradient of its outputs, or None if none came.
        parameter_gradient: The gradient of its own parameters, or None.
        error: From `compare`, the relative error of that gradient.

    Example:
        >>> import nantrace, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 1, bias=False))
        >>> _ = torch.nn.init.constant_(model[0].weight, 5000.0)
        >>> with nantrace.trace(model) as report:
        ...     model(torch.ones(4)).backward()
        >>> layer = report.layers["0"]
        >>> layer.calls, layer.activation.max, layer.risk
        (1, 20000.0, 'near')
    """

    calls: int
    risk: str
    activation: Range | None
    gradient: Range | None
    parameter_gradient: Range | None
    _: KW_ONLY
    error: float | None = None


@dataclass(frozen=True)
class StepWarning:
    """Something that is wrong although the step may be finite.

    Attributes:
        kind: Such as "underflow" or "climbing". Later releases may add values.
        module: The module that it is about, if any.
        message: What is wrong, and how to fix it.

    Example:
        >>> import nantrace, torch
        >>> model = torch.nn.Linear(4, 1).half()  # fp16 gradients, and no loss scaler
        >>> with nantrace.trace(model) as report:
        ...     model(torch.ones(4).half()).backward()
        >>> [warning.kind for warning in report.warnings]
        ['loop']
    """

    kind: str
    module: str | None
    message: str
    _: KW_ONLY
    _text: Text = field(default=(), compare=False, repr=False)  # the message in parts


@dataclass(frozen=True)
class Edit:
    """A line of source to replace. A rerun with it was finite. nantrace never edits a file itself.

    Attributes:
        file: The path of the source file.
        line: The number of the line, counting from 1.
        old: Its text, without the indentation.
        new: The text to put in its place.

    Example:
        >>> import nantrace
        >>> edit = nantrace.Edit("train.py", 12, "y = x.sqrt()", "y = x.clamp(min=1e-12).sqrt()")
        >>> "    y = x.sqrt()".replace(edit.old, edit.new)
        '    y = x.clamp(min=1e-12).sqrt()'
    """

    file: str
    line: int
    old: str
    new: str


@dataclass(frozen=True)
class Environment:
    """What the step ran on."""

    torch: str
    python: str
    device: str


@dataclass(frozen=True, repr=False)
class Fix:
    """What reruns of a step found. Print it for lines to paste.

    Attributes:
        fp32_modules: The modules to give to `keep_fp32`.
        loss_scale: A safe power of two, for an overflow the largest; None if the gradients need no scaling.
        fails_in_fp32: The step has a bug that no change of precision fixes.
        verified: Reruns with exactly this fix confirmed it. For an overflow that is a finite step with no hidden
            overflow: in one rerun, or in one for each of 16 draws if the step uses random numbers.
        edits: For a bug, lines of your code with an eps or a clamp added. They make the step finite, which does not
            show that they are right for your model.

    Example:
        >>> import nantrace, torch
        >>> model = torch.nn.Linear(4, 1)
        >>> fix = nantrace.find_fix(lambda: model(torch.zeros(4).log()).sum(), model)
        >>> fix.fails_in_fp32, fix.fp32_modules
        (True, [])
    """

    fp32_modules: list[str]
    loss_scale: float | None
    fails_in_fp32: bool
    verified: bool
    _text: str = field(default="", compare=False)
    _: KW_ONLY
    edits: tuple[Edit, ...] = ()

    @property
    def _lines(self) -> tuple[str, ...]:
        return tuple(self._text.splitlines())

    def __repr__(self) -> str:
        return for_the_console(self._text)


@dataclass(frozen=True)
class Module:
    """A layer and its place in the model. `peak` is the largest value of its forward pass that counts for risk."""

    name: str
    type: str
    parent: str | None
    peak: float | None
    layer: Layer
    _: KW_ONLY
    note: str | None = None  # why its risk is not what its ranges suggest
    gradient_peak: float | None = None  # its largest gradient that was held in the narrow format, as scaled
    harmed_from: int | None = None  # if its first call was finite: the entry of the flow for the first that was not

    @property
    def highest(self) -> float | None:
        """Returns the layer's largest finite value, even if it does not count for risk.

        Tables, boxes and charts show it.
        """
        return max(self.peak or 0.0, peak_of(self.layer.activation) or 0.0) or peak_of(self.layer.activation)


@dataclass(frozen=True)
class Onset:
    """When and why a run began to go wrong.

    Attributes:
        step: The first step that shows it, counting from 0.
        module: The module in which it began, if there is one.
        cause: One of these. Later releases may add values.
            "rate_jump": the learning rate rose sharply.
            "optimizer_reset": the optimizer lost its state.
            "setting_changed": another setting of the optimizer changed, such as its weight decay.
            "group_added": the optimizer was given another parameter group.
            "mode_changed": modules were switched between train and eval mode.
            "weights_replaced": weights changed between two updates.
            "stale_gradients": gradients were left over from the previous step.
            "bad_batch": a batch was far outside the range of the earlier ones.
            "scale_collapse": the loss scale kept falling, while the steps were skipped.
            "attention_logits": attention logits grew until the softmax saturated.
            "diverging": the loss, the activations or a weight drifted away, with no event before it.
            "unknown": the history shows none of these.

    Example:
        >>> import nantrace, torch
        >>> model, batch = torch.nn.Linear(4, 1), torch.eye(4)
        >>> optimizer = torch.optim.SGD(model.parameters(), 0.001)
        >>> compute_loss = nantrace.watch(lambda x: (model(x) - 2).square().mean(), model)
        >>> for step in range(70):
        ...     optimizer.param_groups[0]["lr"] = 0.001 if step < 60 else 10.0
        ...     optimizer.zero_grad()
        ...     compute_loss(batch).backward()
        ...     optimizer.step()
        >>> compute_loss.close()
        >>> report = compute_loss.reports[0]
        >>> report.status, report.onset.step, report.onset.cause
        ('diverging', 60, 'rate_jump')
    """

    step: int
    module: str | None
    cause: str


@dataclass(frozen=True)
class Moment:
    """One step of a watched run. `loss` is None where it was not finite."""

    step: int
    loss: float | None
    scale: float | None
    skipped: bool
    _: KW_ONLY
    rate: float | None = None  # the highest learning rate
    evidence: float | None = None  # the figure that shows the onset's cause


@dataclass(frozen=True)
class Diagnosis:
    """The content of a report. It includes the sentences, so that a saved report reads the same in every release."""

    status: str
    headline: str
    verdict: tuple[Row, ...]
    dtype: str = "float16"
    origin: Origin | None = None
    modules: tuple[Module, ...] = ()
    flow: Flow = ()
    origin_flow: int | None = None
    warnings: tuple[StepWarning, ...] = ()
    max_loss_scale: float | None = None
    rank: int | None = None
    step: int | None = None
    history: tuple[Moment, ...] = ()
    _: KW_ONLY
    stack_lines: tuple[str, ...] = ()  # the text of each frame of the origin's stack
    error: float | None = None
    fix: Fix | None = None
    onset: Onset | None = None
    evidence_name: str = ""  # of the figure in `history`
    stage: int | None = None  # of a pipeline
    environment: Environment | None = None
    call: int | None = None  # of the model, in a script that only predicts
    layer_history: tuple[LayerHistory, ...] = ()  # of a run that is diverging


def peak_of(*ranges: Range | None) -> float | None:
    """Returns the largest finite absolute value in any of these ranges."""
    return max((abs(v) for r in ranges if r for v in (r.min, r.max) if v is not None), default=None)


def is_bad(*ranges: Range | None) -> bool:
    return any(r.nans or r.infs for r in ranges if r)
