"""onnx-gpt2 transform model.onnx --load passes/last_token.py --passes last-token"""

from dataclasses import dataclass

import onnx_ir as ir

from onnx_gpt2_tools import Editor, Log, NewInterface, Pass, RefusedError


@dataclass(frozen=True)
class LastToken(Pass):
    """Compute logits for the last token only, which is all that generation reads.

    logits[batch, sequence, vocabulary]  ->  logits[batch, 1, vocabulary]
    """

    output: str = "logits"

    def apply(self, model: ir.Model, log: Log) -> NewInterface:
        logits = next((value for value in model.graph.outputs if value.name == self.output), None)
        head = logits and logits.producer()
        if head is None or head.op_type != "MatMul" or logits.shape is None or len(logits.shape) != 3:
            raise RefusedError(f"it has no output {self.output!r} of rank 3 that comes straight from a MatMul.")
        if model.opset_imports[""] < 10:
            raise RefusedError("it needs opset 10 or later; put opset12 first.")
        op = Editor(model).before(head)
        head.replace_input_with(0, op.Slice(head.inputs[0], [-1], [2**63 - 1], [1]))
        logits.shape = ir.Shape([logits.shape[0], 1, logits.shape[2]])
        log.changed("head applied to the last token")
        return NewInterface(outputs=lambda old: old | {self.output: old[self.output][:, -1:]})
