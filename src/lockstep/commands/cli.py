"""The `lockstep` command. Nothing heavy is imported until the signal handlers are set."""

import importlib
import sys
from pathlib import Path
from typing import NoReturn

import lockstep
from lockstep import registry
from lockstep.distributed import signals
from lockstep.errors import InputError, suggest
from lockstep.storage.trust import search_current_folder

COMMANDS = {"train": "lockstep.commands.train", **registry.entries("commands")}
SUMMARIES = {"train": "train a mix of tasks, score it and save a model"}
SUMMARIES |= {name: addon["summary"] for addon in registry.addons().values() for name in addon.get("commands", ())}
TRAINING = ("train", "doctor", "compare")  # the other commands open the model in `run_dir`
USAGE = "\n".join(
    [
        "usage: lockstep COMMAND [key=value ...]\n",
        *(f"  {name:<10}{summary}" for name, summary in SUMMARIES.items()),
        "\nlockstep COMMAND --help lists a command's settings, and lockstep --version the version.",
    ]
)


def main(argv: list[str] | None = None) -> NoReturn:
    signals.listen()
    from lockstep.distributed.layout import launched_rank
    from lockstep.distributed.processes import exit_code, flush_output, leave
    from lockstep.terminal import set_up_messages

    set_up_messages(launched_rank())
    try:
        code = exit_code(lambda: _run(sys.argv[1:] if argv is None else argv), launched_rank())
    finally:
        flush_output()
    if code:
        leave(code)
    sys.exit(0)


def _run(argv: list[str]) -> int:
    # `deepspeed` and `torch.distributed.launch` add this flag; the environment says the same.
    name, *rest = [word for word in argv if not word.startswith(("--local_rank=", "--local-rank="))] or ["--help"]
    if name in ("-h", "--help"):
        print(USAGE)
    elif "--version" in (name, *rest):
        print(f"lockstep {lockstep.__version__}")
    elif name not in COMMANDS:
        raise InputError(f"There is no command {name!r}. {suggest(name, COMMANDS)}{registry.note_on_missing()}")
    else:
        from lockstep.config.arguments import parse

        command = importlib.import_module(COMMANDS[name])
        arguments = parse(rest, name, command.__doc__ or "")
        keys = ["init_from", "ckpt_path", "teacher"]
        if name not in TRAINING:
            keys.append("run_dir")
        opened = [Path(str(path)) for path in map(arguments.value, keys) if path]
        search_current_folder([] if arguments.value("trust_code") is True else opened)
        return command.run(arguments)
    return 0
