"""A model's inputs and outputs: what each is for, and feeds that fit them. Tensor names are matched only here.

A feed holds a value for each input, by name. Making one takes three steps:

    inputs = describe_inputs(model)                    # roles.py: each input's role, dims and limit
    shapes = planned_shapes(inputs, Plan(2, (7,)))     # sizes.py: a batch of 2 and 7 tokens, with tied dims kept tied
    feed = make_feed(inputs, shapes)                   # feeds.py: values that nearly any model takes

| to | use |
| --- | --- |
| size each free dim yourself | `sizes.shapes_by(inputs, size_of)` or `sizes.shapes_along(inputs, axes, size, other)` |
| choose the values yourself | `feeds.make_feed(inputs, shapes, fill)` |
| add the mask, positions and empty cache that a feed lacks | `feeds.completed(feed, inputs)` |
| feed a language model given tokens, and hand its cache on | `convention.Convention` |
| find the tables that inputs index | `lookups` |
| ask what the name of an input, an output or a dim suggests | `names` |
| pair a stream's states with the outputs that they are fed from | `states` |
"""
