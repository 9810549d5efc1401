"""The one engine behind `run`, `watch` and the callbacks: it notes each step, checks it, and explains a bad one."""

from . import hooks
from .checker import Checkup, non_finite
from .explainer import Explainer, Explanation, Request
from .judging import judge_error
from .monitor import Monitor
from .outcomes import Attachments
from .ranks import Ranks
from .run_log import RunLog
from .step import StepState, Verdict, weights_of

__all__ = [
    "Attachments",
    "Checkup",
    "Explainer",
    "Explanation",
    "Monitor",
    "Ranks",
    "Request",
    "RunLog",
    "StepState",
    "Verdict",
    "hooks",
    "judge_error",
    "non_finite",
    "weights_of",
]
