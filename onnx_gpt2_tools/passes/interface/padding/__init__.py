"""The `skip-padding` pass.

It finds the mask and its text (`text.py`), traces the model on a few masks (`probes.py`), and picks the nodes that are
to work on the kept tokens alone (`packing.py`). What they then give at a skipped token is wrong. So it follows those
wrong entries through the rest of the graph (`reach.py`), until it has a rule for which tokens to keep (`keeping.py`)
under which they reach nothing but an output's own padded tokens (`outputs.py`). Then it edits the graph
(`rewriting.py`).
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ....errors import RefusedError
from ....promise import TokenAxes, ZeroAtPadding
from ....rewriting.base import Log, Pass
from ....text import listing
from ...unread import SkipUnread
from ..flow.preparing import prepare
from ..flow.tracer import require_tracer
from .keeping import KEEPINGS, Keeping
from .outputs import PaddingIsRead, outputs_to_zero
from .packing import choose_packing
from .probes import Probes
from .reach import Reach
from .rewriting import rewrite

_LEAST_OPSET = 11  # for CumSum


@dataclass(frozen=True)
class SkipPadding(Pass):
    """Run the layers that work token by token on the real tokens alone, by the attention mask.

    An output for each token becomes 0 at padded tokens. All else stays exact, and the inputs stay as they are.

    The mask is [batch, tokens], with 1 for a real token, in any pattern. With a cache, its last columns are the new
    tokens. Attention may be spelt out, or be the standard Attention or a com.microsoft.MultiHeadAttention. Cuts are
    first moved up as in `skip-unread`, since none can be moved into the gathered layers afterwards.

    In some rows a model does read its padding. Such a row is computed whole, at the old cost, and so stays exact. The
    pass takes the first of these rules that is enough, and a note names it:

    - no row, if the model reads only real tokens;
    - rows with no real token, if it attends to all their tokens alike and pools them;
    - rows whose first token is padding, if it reads a class token, or gives NaN for a query that sees only padding;
    - rows whose last token is padding, if it reads x[:, -1], as after `last-token`;
    - all rows but real tokens followed by padding, if it finds its last token by the mask's sum.

    It refuses, and names the node through which a padded token reaches an output:

    - tokens that mix without the mask: a plain mean, a convolution or a recurrent layer along the text,
      DynamicQuantizeLinear;
    - a token that is picked by the ids, or at another fixed place: x[argmax(ids)], x[:, 1];
    - a mask that may leave some weight: a fill above -9000, or one that depends on the ids too;
    - an unknown op, another attention op, a subgraph that reads the tokens, and routing with NonZero.

        attend(x @ W)  ->  attend(spread(real_tokens(x) @ W))
    """

    def apply(self, model: ir.Model, log: Log) -> ZeroAtPadding:
        prepare(model, log, _LEAST_OPSET)
        if SkipUnread().move_cuts(model, log):  # none can be moved into the packed layers afterwards
            model.graph.sort()
        with require_tracer(model) as tracer:
            probes = Probes(tracer)
            packing = choose_packing(probes)
            keeping, zeroed = _choose_keeping(Reach(probes, packing))
        promise = ZeroAtPadding(probes.mask.name or "", {value.name or "": axes for value, axes in zeroed.items()})
        rewrite(probes, packing, keeping, zeroed)
        log.changed("nodes that now skip padded tokens", len(packing))
        if keeping.whole_rows:
            log.note(f"Padding can reach an output in {keeping.whole_rows}, so such a row is computed whole.")
        if zeroed:
            log.note(f"At padded tokens these outputs are now 0: {listing(map(repr, promise.outputs), 4)}.")
        return promise


def _choose_keeping(reach: Reach) -> tuple[Keeping, dict[ir.Value, TokenAxes]]:
    """The first rule that keeps the promise, with the outputs that are then to be 0 at padded tokens."""
    refusals: list[RefusedError] = []
    for keeping in KEEPINGS:
        try:
            return keeping, outputs_to_zero(reach, keeping)
        except PaddingIsRead as refusal:
            refusals.append(refusal)
    raise refusals[-1]  # the last rule skips least, so no corner case is to blame for this one
