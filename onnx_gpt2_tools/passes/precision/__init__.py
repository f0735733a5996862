"""Passes that lower precision, within a budget."""

from ...rewriting.base import Pass

PASSES: list[type[Pass]] = []
