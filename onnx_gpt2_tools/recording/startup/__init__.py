"""The folder that `record` puts on a program's PYTHONPATH."""
