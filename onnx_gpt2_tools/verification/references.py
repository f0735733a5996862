"""A reference says what a candidate should give: a feed goes in, and the right outputs come out.

The usual one is the `run` of the model that was last accepted. Any function of that form will do: one that pads the
rows and runs the original, one that runs two models in turn, or one that runs no model at all. A contract may wrap one
reference in another, as that of `dynamic-batch` does to ask a model of fixed batch about any number of rows.
"""

from __future__ import annotations

from typing import Protocol

from ..promise import Values


class Reference(Protocol):
    def __call__(self, feed: Values, /) -> Values:
        """The outputs by name. Raises RunFailure if it has no answer for this feed; others are then tried."""
