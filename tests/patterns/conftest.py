import warnings

import pytest


@pytest.fixture(autouse=True)
def _old_weight_norm_is_still_in_use():
    warnings.filterwarnings("ignore", ".*weight_norm. is deprecated")
