"""Fusions for convolutional and dense layers."""

from ....rewriting.driver import Rewrite

MEMBERS: list[Rewrite] = []
