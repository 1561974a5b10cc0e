"""The least that a monitor can cost: cheap reads every 200 ms, GPM every second, energy every 10 s."""

import itertools
import time

from dvfsd.drivers import open_driver
from dvfsd.gpu.records import Counter

EVERY_N_POLLS = {
    Counter.UTILIZATION: 1,
    Counter.CLOCKS: 1,
    Counter.POWER: 1,
    Counter.EVENT_REASONS: 1,
    Counter.GPM: 5,
    Counter.ENERGY: 50,
}


def main():
    driver = open_driver()
    gpus = [driver.open(index) for index in range(driver.connect())]
    for poll in itertools.count():
        for gpu in gpus:
            gpu.read({counter for counter, n in EVERY_N_POLLS.items() if poll % n == 0})
        time.sleep(0.2)


if __name__ == "__main__":
    main()
