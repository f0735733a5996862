"""The user's own data: what `--inputs` takes."""
