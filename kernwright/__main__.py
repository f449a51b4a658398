"""Starts the `kernwright` command."""

import importlib
import io
import signal
import sys


def main() -> None:
    # Until the libraries have loaded there is nothing to save, so Ctrl-C just ends the process. As an exception it
    # would print a traceback, or come out of an extension module as an ImportError.
    usual = signal.getsignal(signal.SIGINT)
    if usual is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    importlib.import_module("kernwright.ops")
    from kernwright import cli

    signal.signal(signal.SIGINT, usual)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A layer's name may have letters that the locale's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    cli.main(prog_name="kernwright")


if __name__ == "__main__":
    main()
