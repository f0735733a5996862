"""`record` keeps a sample of what a program feeds to ONNX Runtime.

`hooks`, `recorder` and `ledger` run inside that program, whose Python may be as old as 3.9 and have nothing of ours
installed. They import only NumPy and the standard library.
"""

DEFAULT_MAX_MB = 1000  # room for four models' full samples
