import pytest

from tests.addons.kernels.inputs import bert
from tests.support import encoders
from tests.support.commands import Commands


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    """Gives the folder of a family's tiny encoder."""
    root = tmp_path_factory.mktemp("families")
    return lambda family: root / family if (root / family).exists() else encoders.build(family, root / family)


@pytest.fixture(scope="session")
def lockstep(home):
    """Its encoder has one layer, since the interpreter is slow."""
    commands = Commands(home)
    commands.defaults.append(f"model.encoder={bert(home / 'one-layer', num_hidden_layers=1)}")
    return commands
