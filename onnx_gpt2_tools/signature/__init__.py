"""A model's inputs and outputs: what each is for, and feeds that fit them. Tensor names are matched only here."""
