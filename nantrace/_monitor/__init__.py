"""The one engine behind `run`, `watch` and the callbacks: it notes each step, checks it, and explains a bad one."""

from . import hooks
from .checker import Checkup, non_finite
from .explainer import Explainer, Explanation, Request
from .monitor import Monitor, Step, Verdict, weights_of
from .outcomes import Attachments, Outcomes
from .ranks import Ranks
from .triage import Triage

__all__ = [
    "Attachments",
    "Checkup",
    "Explainer",
    "Explanation",
    "Monitor",
    "Outcomes",
    "Ranks",
    "Request",
    "Step",
    "Triage",
    "Verdict",
    "hooks",
    "non_finite",
    "weights_of",
]
