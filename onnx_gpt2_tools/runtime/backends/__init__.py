"""One file for each runtime, named as `--for` names it.

A backend runs in the worker process, perhaps under another Python (3.8 or later), so it imports nothing from this
package. Its file defines a class `Backend`:

    title: str                       the runtime's name in reports
    install: str                     what to do if making one raises ImportError
    __init__(**options)              from `--for NAME:key=value`; it sets `version`
    load(model) -> run               `model` has `path`, `data_files`, `outputs`, `defaults` (the inputs that have
                                     one), `threads` and `libraries`
    run(feed) -> outputs             both are dicts of NumPy arrays
    remarks: list[str]               optional: what the user should know about the last model that ran
"""
