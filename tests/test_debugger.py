"""`nantrace run --pdb`."""

import textwrap

import pytest
from scripts import MODEL, forked

CELL = """
class Cell(nn.Linear):
    def forward(self, rows):
        total = super().forward(rows)
        for turn in range(5):
            margin = limit - turn + 0 * total
            total = total + margin.sqrt()
        return total

cell = Cell(4, 1)
optimizer = torch.optim.SGD(cell.parameters(), 1e-3)
for step in range(6):
    limit = {limit} if step == 4 else 9.0
    optimizer.zero_grad()
    spare = cell(batch())
    (spare * 0 + {loss}).sqrt().sum().backward()
    optimizer.step()
"""


def debugged(folder, source, commands):
    (folder / "commands").write_text(commands)
    start = "import sys\nsys.stdin = open('commands')\n" + MODEL
    return forked(folder, textwrap.dedent(source), "--pdb", "train.py", start=start)


@pytest.mark.parametrize(
    ("limit", "loss", "asked", "answer"),
    [("2.5", "1", "turn, margin.max().item()", "(3, -0.5)"), ("9.0", "3.5 - step", "step, spare.numel()", "(4, 3)")],
    ids=["in a loop in a module", "in the script's own code"],
)
def test_it_opens_in_the_frame_of_the_origin(tmp_path, limit, loss, asked, answer):
    done = debugged(tmp_path, CELL.format(limit=limit, loss=loss), f"p {asked}\ncontinue\n")
    assert answer in done.stdout and done.returncode == 1 and done.reports[0].step == 4, done.stdout + done.stderr


def test_for_a_backward_origin_it_opens_at_the_forward_line(tmp_path):
    done = debugged(tmp_path, CELL.format(limit="4.0", loss="1"), "p limit\nlist\nquit\n")
    assert done.reports[0].origin.phase == "backward" and "-> total = total + margin.sqrt()" in done.stdout


def test_with_no_input_it_says_so(tmp_path):
    done = debugged(tmp_path, CELL.format(limit="2.5", loss="1"), "")
    assert "The debugger was not opened, because there is no terminal" in done.said and done.returncode == 1
