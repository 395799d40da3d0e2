"""This is the `symdims` program. It prepares the process, which is ours alone, and runs the command line."""

import os
import signal
import sys


def main() -> int:
    _open_closed_streams()
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    if on_ctrl_c is signal.default_int_handler:
        # There is nothing to clean up yet, and an interrupted import fails with a traceback.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        _answer_help()
        from symdims._cli import command
    except (MemoryError, ImportError, OSError) as error:  # A library that does not fit is an ImportError.
        cause = " ".join(str(error).split())[-300:] or "out of memory"
        print(f"symdims: cannot start: {cause}", file=sys.stderr)
        return 2
    signal.signal(signal.SIGINT, on_ctrl_c)
    try:
        return command.main()
    finally:
        _drop_unwritable_output()


def _answer_help() -> None:
    """Answer `--help` and `--version` before onnx is imported, which takes a second."""
    if sys.argv[1:] in (["-h"], ["--help"], ["--version"]):
        from symdims._cli.flags import make_parser

        make_parser().parse_args()


def _open_closed_streams() -> None:
    """Point a closed stdout or stderr at the null device, so that no other file gets its descriptor."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def _drop_unwritable_output() -> None:
    """Keep Python from flushing a full or broken stream as it exits, which would replace our status."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


if __name__ == "__main__":
    raise SystemExit(main())
