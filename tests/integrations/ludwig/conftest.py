import importlib
from unittest import mock

import pytest


@pytest.fixture(scope="session", autouse=True)
def _ludwig():
    """Imported here and not by the test files, which are also collected where Ludwig is absent."""
    # Ludwig imports bitsandbytes, which would ask the Hugging Face Hub for a kernel.
    with (
        mock.patch.dict("os.environ", HF_HUB_OFFLINE="1"),
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
    ):
        importlib.import_module("ludwig.api")
        importlib.import_module("lockstep.integrations.ludwig").register()
        yield
