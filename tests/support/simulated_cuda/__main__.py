"""python -m tests.support.simulated_cuda GUARD COMMANDS: the process that `start` starts."""

import ctypes
import json
import os
import sys
from importlib.util import find_spec


def main(guard, commands):
    ctypes.CDLL(guard)  # before torch loads
    import tests.support.preload  # noqa: F401
    from lockstep import registry
    from lockstep.commands.cli import _run
    from lockstep.distributed.processes import exit_code
    from tests.support.simulated_cuda import device

    device.install()
    if find_spec("triton") and "kernels" in registry.addons():
        from tests.support.simulated_cuda import triton_kernels

        triton_kernels.install()
    for words in json.loads(commands):
        device.operators.clear()
        variables = dict(word.removeprefix("$").split("=") for word in words if word.startswith("$"))
        os.environ.update(variables)
        code = exit_code(lambda words=words: _run([word for word in words if not word.startswith("$")]))
        for name in variables:
            del os.environ[name]
        print(f"\x1e{json.dumps({'code': code, 'operators': device.operators})}\x1e", flush=True)
    os._exit(0)


main(*sys.argv[1:])
