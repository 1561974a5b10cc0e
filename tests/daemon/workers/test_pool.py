import threading

from dvfsd.actuator.journal import Journal
from dvfsd.daemon.timing import Bell
from dvfsd.daemon.workers.exchange import Exchange
from dvfsd.daemon.workers.pool import WorkerPool
from dvfsd.engine.orders import Orders
from dvfsd.gpu.nvml.driver import NvmlDriver
from dvfsd.gpu.records import Lever, Setting
from testbed.daemon import PATIENCE_S, wait_until


class SlowDriver(NvmlDriver):
    def __init__(self):
        super().__init__()
        self.opening, self.may_open = threading.Event(), threading.Event()

    def connect(self):
        self.opening.set()
        self.may_open.wait(PATIENCE_S)
        return super().connect()


def test_a_driver_that_opens_after_the_stop_gets_no_setting(standin, runtime_dir):
    gpu, driver = standin.add("h100", "memory"), SlowDriver()
    exchange = Exchange(Bell())
    exchange.give({gpu.uuid: Orders(Lever.LOCKED_CLOCKS, Setting(None, 300), True)})
    pool = WorkerPool(driver, lambda pid: None, Journal(runtime_dir), exchange)
    pool.start()
    assert driver.opening.wait(PATIENCE_S)
    pool.stop()
    driver.may_open.set()
    wait_until(lambda: gpu.uuid in exchange.conditions)
    pool.stop()
    assert gpu.writes() == []
