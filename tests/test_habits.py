"""Plain Python is the judge of `nantrace run`, on scripts that `habits.py` puts together."""

import pytest
from habits import difference, habits_of


@pytest.mark.parametrize("number", range(30))
def test_a_script_ends_as_plain_python_says_it_should(number, tmp_path):
    assert difference(number, tmp_path) is None, (habits_of(number), (tmp_path / "stderr").read_text())
