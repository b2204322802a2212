"""The `lockstep` command. Nothing heavy is imported until the signal handlers are set."""

import importlib
import os
import re
import sys
from collections.abc import Callable
from typing import NoReturn

import lockstep
from lockstep import registry
from lockstep.distributed import signals
from lockstep.distributed.allocator import importing_libraries
from lockstep.errors import InputError, suggest
from lockstep.storage.manifest import search_current_folder

COMMANDS = {"train": "lockstep.commands.train", **registry.entries("commands")}
SUMMARIES = {"train": "train a mix of tasks, score it and save a model"}
SUMMARIES |= {name: addon["summary"] for addon in registry.addons().values() for name in addon.get("commands", ())}
USAGE = "\n".join(
    [
        "usage: lockstep COMMAND [key=value ...]\n",
        *(f"  {name:<10}{summary}" for name, summary in SUMMARIES.items()),
        "\nlockstep COMMAND --help lists a command's settings, and lockstep --version the version.",
    ]
)


def main(argv: list[str] | None = None) -> NoReturn:
    run_and_exit(_run, argv)


def run_and_exit(command: Callable[[list[str]], int | None], argv: list[str] | None = None) -> NoReturn:
    """Call `command` with the command line's words. A known failure ends in one line, with no traceback."""
    signals.listen()
    signals.follow_torchrun()
    from lockstep.distributed.layout import launched_rank
    from lockstep.distributed.processes import exit_code, flush_output, leave
    from lockstep.terminal import set_up_messages

    set_up_messages(launched_rank())
    try:
        code = exit_code(lambda: command(sys.argv[1:] if argv is None else argv), launched_rank())
    finally:
        flush_output()
    if code:
        leave(code)
    sys.exit(0)


def _run(argv: list[str]) -> int:
    # `deepspeed` and `torch.distributed.launch` put this flag before the command's name.
    name, *rest = [word for word in argv if not word.startswith(("--local_rank=", "--local-rank="))] or ["--help"]
    if name == "-sc":  # the shell asks for completions, and Hydra must not take the command's name for an override
        os.environ["COMP_LINE"] = re.sub(r"^(\S+) +\w+ ", r"\1 ", os.environ.get("COMP_LINE", ""))
        name, rest = "train", argv
    if name in ("-h", "--help"):
        print(USAGE)
    elif "--version" in (name, *rest):
        print(f"lockstep {lockstep.__version__}")
    elif name not in COMMANDS:
        raise InputError(f"There is no command {name!r}. {suggest(name, COMMANDS)}{registry.note_on_missing(name)}")
    elif name == "train":
        importlib.import_module(COMMANDS[name]).run_script(rest)
    else:
        with importing_libraries():
            from lockstep.config.arguments import parse

            command = importlib.import_module(COMMANDS[name])
        arguments = parse(rest, name, command.__doc__ or "")
        sys.argv[1:] = [name, *arguments.words, *arguments.flags]  # without secrets, since trackers record it
        # A command that sets `TRAINS` writes to its `run_dir`. The others open the model there.
        search_current_folder(arguments.untrusted(opens_run_dir=not getattr(command, "TRAINS", False)))
        return command.run(arguments)
    return 0
