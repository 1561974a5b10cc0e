"""Simulated card models that no node of `--simulate` has, and that only tests and benchmarks use."""

from msgspec.structs import replace

from dvfsd.gpu.records import Lever, Link
from dvfsd.sim.specs import GTX_1080_TI, H100, RTX_8000, V100, PowerModel, clock_ladder

GH200 = replace(H100, name="NVIDIA GH200 480GB", links={**H100.links, Link.C2C: 450e9})
RTX_2080_TI = replace(RTX_8000, name="NVIDIA GeForce RTX 2080 Ti", mem_mhz=6800, limit_w=250)
P100 = replace(
    V100,
    name="Tesla P100-PCIE-16GB",
    architecture="pascal",
    clocks_mhz=clock_ladder(544, 1328, 12.5),
    boost_mhz=1328,
    mem_mhz=715,
    power=PowerModel(knee_mhz=1125, floor_voltage=0.89, empty_w=26, idle_w=36, core_w=150, dram_w=40),
    min_limit_w=125,
    limit_w=250,
    links=GTX_1080_TI.links,
    dram_bytes_s=732e9,
    flop_s={"fp16": 19e12, "fp32": 9.5e12, "fp64": 4.8e12},
    counters=GTX_1080_TI.counters,
    levers=(Lever.APPLICATION_CLOCKS, Lever.POWER_LIMIT),
)
