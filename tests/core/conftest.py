import pytest

from support.model import Model


@pytest.fixture
def model(tmp_path):
    model = Model(tmp_path / "state.db")
    yield model
    model.store.close()
