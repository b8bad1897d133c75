"""Puts a stand-in in the CUDA driver's place, so that the runtime, queued runs and the tuner run without a GPU."""

import contextlib
import functools
import gc
import tempfile

from cuda.bindings import driver as cu

from tests.stand_in import kernels, product, versions
from tests.stand_in.driver import Driver
from tests.stand_in.nvjpeg import Nvjpeg

current = None
"""The stand-in that is installed."""


def install(patch):
    """It poses as the oldest driver that weldnn claims."""
    driver = Driver(product.OLDEST_DRIVER)
    for name in versions.CALLS:
        patch.setattr(cu, name, functools.partial(driver.call, name))
    driver.nvjpeg = Nvjpeg(driver)
    add_edges = functools.partial(driver.call, "cuGraphAddDependencies")
    product.redirect(patch, kernels.compile_kernel, add_edges, driver.nvjpeg)
    patch.setitem(globals(), "current", driver)
    return driver


@contextlib.contextmanager
def installed(patch):
    """At the end, nothing may have been misused, and all but streams and events must have been given back."""

    def leaked():
        return {kind: count for kind, count in driver.held().items() if kind not in ("Stream", "Event")}

    if product.has_opened_a_gpu():
        gc.collect()  # What earlier tests left must go back to the real driver.
    for name in "WELDNN_EMULATE", "WELDNN_ISOLATE":
        patch.delenv(name, raising=False)
    with tempfile.TemporaryDirectory() as folder:
        patch.setenv("WELDNN_CACHE_DIR", folder)  # Its cubins and times must stay out of the real cache.
        driver = install(patch)
        try:
            yield driver
            if leaked():
                gc.collect()
        finally:
            product.disown()
    assert not driver.misuses, driver.misuses
    assert driver.fatal or not leaked(), f"never given back: {leaked()}"
