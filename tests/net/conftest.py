import gc

import pytest

import weldnn
from tests.cli.conftest import command, x  # noqa: F401
from tests.net.support import mixer


@pytest.fixture
def net(cpu_or_gpu):
    with weldnn.load(mixer(), device=cpu_or_gpu) as net:
        yield net


@pytest.fixture
def gpu_net(gpu):
    with weldnn.load(mixer(), device=gpu) as net:
        yield net


@pytest.fixture
def lib(request, gpu):
    """See `libraries.each_of`."""
    return request.param()


@pytest.fixture
def held(gpu, monkeypatch):
    """What weldnn has taken from the driver and not given back. Other processes on the GPU do not disturb it."""
    from cuda.bindings import driver

    gc.collect()
    live = set()

    def watch(take_name, give_name):
        take, give = getattr(driver, take_name), getattr(driver, give_name)

        def taking(*arguments):
            result = take(*arguments)
            if not result[0]:
                live.add((take_name, int(result[1] if len(result) > 1 else arguments[0])))
            return result

        def giving(handle):
            result = give(handle)
            if not result[0]:
                live.discard((take_name, int(handle)))
            return result

        monkeypatch.setattr(driver, take_name, taking)
        monkeypatch.setattr(driver, give_name, giving)

    watch("cuMemAlloc", "cuMemFree")
    watch("cuMemHostRegister", "cuMemHostUnregister")
    watch("cuModuleLoadData", "cuModuleUnload")
    watch("cuGraphInstantiate", "cuGraphExecDestroy")
    gc.disable()  # Memory must come back at once, and not when cycles are next collected.
    yield live
    gc.enable()
