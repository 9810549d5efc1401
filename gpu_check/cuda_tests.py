"""Runs tests that are marked `cuda`. Its arguments are how many processes it may use, and pytest's `-k`."""

import importlib.util
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from collections import Counter
from pathlib import Path

from .parts import CHECKOUT
from .rows import record


def main(jobs, pattern):
    # Other test files import libraries that may be missing, and one turns Triton's interpreter on.
    files = [path for path in sorted(CHECKOUT.glob("tests/test_*.py")) if "mark.cuda" in path.read_text("utf-8")]
    results = Path("results.xml").resolve()
    options = ["-m", "cuda", "-k", pattern, "-p", "no:cacheprovider", "--tb=short", "--continue-on-collection-errors"]
    options += [f"--junitxml={results}", f"--basetemp={results.with_name('tests')}"]
    if jobs >= 8 and importlib.util.find_spec("xdist"):
        options += ["-n", "4"]
    status = subprocess.run([sys.executable, "-m", "pytest", *options, *files], cwd=CHECKOUT).returncode

    passed, skipped = 0, Counter()
    for case in ElementTree.parse(results).iter("testcase"):
        failures = [*case.iter("failure"), *case.iter("error")]
        if failures:
            record(case.get("name"), "FAILED", failures[0].get("message", ""), failures[0].text or "")
        elif case.find("skipped") is not None:
            skipped[case.find("skipped").get("message", "")] += 1
        else:
            passed += 1
    record(f"{passed} tests passed", "ok" if passed or skipped else "FAILED")
    for reason, count in skipped.items():
        record(f"{count} tests", "skipped", reason)
    return 0 if status == 1 else status  # 1 means failed tests, and those have their rows


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2]))
