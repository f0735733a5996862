"""Whether a model is right in a target, which is the runtime that `--for` names, and where it first goes wrong."""
