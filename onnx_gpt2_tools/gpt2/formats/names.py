"""Weights' names in the formats that spell them as paths."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..model import HEAD, POSITIONS, TOKENS


@dataclass(frozen=True)
class Naming:
    root: str
    tables: dict[str, str]
    gain: str
    shift: str
    kernel: str
    bias: str

    def spell(self, name: str) -> str:
        """This format's name for one of Hugging Face's. Any other name stays as it is."""
        if name in self.tables:
            return f"{self.root}/{self.tables[name]}"
        if not (match := re.fullmatch(r"(h\.\d+\.[\w.]+|ln_f)\.(weight|bias)", name)):
            return name
        weight, bias = (self.gain, self.shift) if "ln_" in name else (self.kernel, self.bias)
        part = match[1].replace("h.", "h", 1).replace(".", "/")
        return f"{self.root}/{part}/{weight if match[2] == 'weight' else bias}"

    def recognise(self, spelled: str) -> str:
        """The reverse of `spell`."""
        part = re.sub(r"^h(?=\d)", "h.", spelled.removeprefix(f"{self.root}/").rpartition("/")[0]).replace("/", ".")
        guesses = (*self.tables, f"{part}.weight", f"{part}.bias")
        return next((name for name in guesses if self.spell(name) == spelled), spelled)


OPENAI = Naming("model", {TOKENS: "wte", POSITIONS: "wpe"}, "g", "b", "w", "b")
DISCO = Naming(
    "transformer",
    {TOKENS: "wte/embedding", POSITIONS: "wpe/embeddings", HEAD: "lm_head/embedding"},
    *("gamma", "beta", "kernel", "bias"),
)
