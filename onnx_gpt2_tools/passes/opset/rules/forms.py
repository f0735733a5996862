"""Rules for changes of form that many operators went through."""

from __future__ import annotations

from ..site import Rule, Site, require


def to_inputs(*names: str) -> Rule:
    """Attributes became inputs. An empty list meant the same as none."""

    def rule(s: Site) -> None:
        s.set_inputs(s.x, *(s.pop(name) or None for name in names))

    return rule


def renamed(op_type: str) -> Rule:
    def rule(s: Site) -> None:
        s.node.op_type, s.edited = op_type, True

    return rule


def respelt(name: str, **spellings: str) -> Rule:
    def rule(s: Site) -> None:
        if name in s.node.attributes and s.get(name) in spellings:
            s.set(**{name: spellings[s.get(name)]})

    return rule


def lacks(name: str, *values: str) -> Rule:
    """The older version does not know these values of an attribute."""
    return lambda s: require(s.get(name) not in values, f"older opsets have no {name}={s.get(name)}")
