import pytest

from tcc.targets import runnable_targets


@pytest.fixture(params=[name for name in runnable_targets() if name != "cuda"])
def target(request):
    return request.param
