"""The `onnx-gpt2` command. Commands import their libraries when run, so that `--help` is instant."""

from __future__ import annotations

import gc
import os
import signal
import sys
import warnings
from typing import Any

import click

from ..errors import InputError, RefusedError, ToolError
from . import bench, gpt2, record, surgery, terminal
from .deferred_sympy import defer_sympy

_INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ToolError as error:
            message, status = str(error), error.exit_status
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            message, status = str(error), InputError.exit_status
        except MemoryError:
            message, status = "Out of memory.", RefusedError.exit_status
        except KeyboardInterrupt:
            message, status = "Interrupted.", _INTERRUPTED
        terminal.progress(f"Error: {message}")
        ctx.exit(status)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="onnx-gpt2-tools")
def cli() -> None:
    """ONNX graph surgery that cannot silently break a model, and GPT-2's weights in any format.

    \b
    Exit status:
      0  done, and verified unless --no-verify
      1  behaviour differs
      2  bad usage, or a file that cannot be read or written
      3  refused: the model cannot be converted, or cannot be verified
    """


for command in (*surgery.COMMANDS, bench.bench_command, record.record_command, *gpt2.COMMANDS):
    cli.add_command(command)


def _hang_up(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # a closing terminal sends it twice, which would cut the unwinding short
    raise KeyboardInterrupt


def main() -> None:
    # Unwinding on SIGTERM and SIGHUP, as on Ctrl-C, removes half-written files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal.signal(signal.SIGHUP, _hang_up)
    if sys.platform != "win32":  # the workers of a user's feeds() are ended with it, and have nothing to unwind
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.showwarning = lambda message, *_, **__: terminal.progress(f"Warning: {message}")
    defer_sympy()
    gc.set_threshold(200_000)  # imports and graphs make many objects, and next to no garbage
    try:
        cli()
    finally:
        gc.freeze()  # spares the interpreter a last sweep over them
