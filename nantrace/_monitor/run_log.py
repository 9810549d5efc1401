"""What the monitors of one run share, whichever threads it trains on."""

import logging

from .._data.folder import Folder
from .explainer import Explainer
from .outcomes import Outcomes
from .remarks import Remarks
from .rescue import Rescue
from .triage import Triage


class RunLog:
    def __init__(
        self, explainer: Explainer, folder: Folder | None, log: logging.Logger, rescues: bool, first_step: int = 0
    ) -> None:
        self.explainer = explainer
        self.triage = Triage(first_step)
        self.outcomes = Outcomes(folder, log)
        self.remarks = Remarks(explainer, log)
        self.rescue = Rescue() if rescues else None
