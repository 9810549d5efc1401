"""Checks nantrace on this machine's GPU, and writes one Markdown file to paste into an issue.

python -m gpu_check                 everything, in under 10 minutes
python -m gpu_check lstm cost       only the parts whose name contains one of these words

It needs no network. With the CPU build of torch it uses the tests' stand-in device, and gives no timings.
"""
