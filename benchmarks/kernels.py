"""Do `dvfsd bench`'s kernels reach the card's ceilings? Needs a real GPU, CuPy and PyTorch.

    python -m benchmarks.kernels [--gpu N] [--output FILE]

The Tensor Core and stream kernels are held against PyTorch in the same run, and the FP32 and FP64 kernels
against the arithmetic peak at the clock that the card held. Exits 1 if any falls short.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from dvfsd.calibrate.checks.bench import WARM_UP_S
from dvfsd.cli.bench import SECONDS
from dvfsd.cli.common import format_table

TARGET = 0.9
# FP32 and FP64 multiply-adds per SM and cycle, by compute capability, from the CUDA programming guide.
LANES = {
    (6, 0): (64, 32),
    (6, 1): (128, 4),
    (7, 0): (64, 32),
    (7, 5): (64, 2),
    (8, 0): (64, 32),
    (8, 6): (128, 2),
    (8, 9): (128, 2),
    (9, 0): (128, 64),
}
MATRIX_SIDE = 8192
COPY_BYTES = 2**30


def sustained_rate(launch: Callable[[], object], work: float) -> float:
    """Warmed up and timed for as long as bench is, since the power limit decides the rate."""

    def run(seconds: float) -> float:
        began_s, launches = time.monotonic(), 0
        while time.monotonic() - began_s < seconds:
            for _ in range(50):
                launch()
            torch.cuda.synchronize()
            launches += 50
        return launches * work / (time.monotonic() - began_s)

    run(WARM_UP_S)
    return run(SECONDS)


def product_rate(dtype: torch.dtype) -> float:
    left, right, product = (
        torch.randn(MATRIX_SIDE, MATRIX_SIDE, device="cuda", dtype=dtype) for _ in range(3)
    )
    return sustained_rate(lambda: torch.matmul(left, right, out=product), 2 * MATRIX_SIDE**3)


def copy_rate() -> float:
    source, target = (torch.randn(COPY_BYTES // 4, device="cuda") for _ in range(2))
    return sustained_rate(lambda: target.copy_(source), 2 * COPY_BYTES)


def ceilings(uuid: str, results: dict[str, dict]) -> dict[str, tuple[str, float]]:
    """By kernel: what it is held against, and that rate."""
    devices = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    index = next(i for i, device in enumerate(devices) if str(device.uuid) in uuid)
    torch.cuda.set_device(index)
    device = devices[index]
    found = {
        "tensor": ("PyTorch FP16 matrix product", product_rate(torch.float16)),
        "stream": ("PyTorch device copy", copy_rate()),
    }
    for name, lanes in zip(("fp32", "fp64"), LANES[device.major, device.minor], strict=True):
        if name in results:
            clock_mhz = results[name]["sm_clock_mhz"]
            peak = 2 * lanes * device.multi_processor_count * clock_mhz * 1e6
            found[name] = (f"peak at {clock_mhz:.0f} MHz", peak)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="0")
    parser.add_argument("--output", type=Path, help="Keep bench's JSON here.")
    arguments = parser.parse_args()
    command = [sys.executable, "-m", "dvfsd", "bench", "--json", "--gpu", arguments.gpu]
    bench = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if not bench.stdout:
        return 1
    if arguments.output:
        arguments.output.write_text(bench.stdout)
    report = json.loads(bench.stdout)
    results = {result["kernel"]: result for result in report["results"]}
    against = ceilings(report["gpus"][0]["uuid"], results)

    rows, passed = [], bench.returncode == 0
    for name, result in results.items():
        yardstick, ceiling = against.get(name, (None, None))
        share = ceiling and result["work_per_second"] / ceiling
        good = result["built_for"] in (None, result["class"]) and (share is None or share >= TARGET)
        passed &= good
        rows.append(
            [
                name,
                f"{result['work_per_second']:.4g} {result['unit']}/s",
                f"{result['power_watts']:.0f}",
                f"{result['sm_clock_mhz']:.0f}",
                result["class"],
                yardstick,
                ceiling and f"{ceiling:.4g}",
                share and f"{share:.1%}",
                "ok" if good else "SHORT",
            ]
        )
    print(f"Measured on {report['gpus'][0]['name']}; {len(report['failures'])} kernels failed.")
    print(format_table(["kernel", "rate", "W", "MHz", "class", "against", "its rate", "share", ""], rows))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
