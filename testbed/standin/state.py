"""The layout of the stand-in's state file, as in card.h, and the cards and work it offers."""

from ctypes import Structure, c_char, c_double, c_int64

MAX_GPUS, MAX_FAULTS, MAX_PIDS, QUANTITIES = 72, 8, 16, 9
HANG = FOR_EVER = -1
COMPUTE_LIST, GRAPHICS_LIST, MPS_LIST = 1, 2, 4
DRIVERS = (535, 580, 595)
POWER_MW = 0  # The first of the quantities that a card adds up.


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class Model(Structure):
    _fields_ = (
        ("name", c_char * 96),
        ("unsupported", c_char * 512),
        *_fields(c_int64, "driver architecture brand mig virtualization has_gpm multi_gpu_board"),
        *_fields(c_int64, "lowest_mhz top_mhz step_mhz default_mhz boost_mhz mem_mhz"),
        *_fields(c_int64, "lowest_mem_mhz counter_pct shows_lock"),
        *_fields(c_int64, "min_limit_mw default_limit_mw pcie_generation nvlinks c2c_links"),
    )


class Work(Structure):
    _fields_ = (
        *_fields(c_double, "busy_pct sm_pct pipe_pct dram_pct decoder_pct"),
        *_fields(c_double, "pcie_share nvlink_share c2c_share power_share knee_share"),
    )


class Fault(Structure):
    _fields_ = (("call", c_char * 48), *_fields(c_int64, "code times"))


class Listed(Structure):
    _fields_ = _fields(c_int64, "pid lists memory_mib use_pct")


class CardState(Structure):
    _fields_ = (
        ("model", Model),
        ("work", Work),
        ("faults", Fault * MAX_FAULTS),
        ("uuid", c_char * 96),
        *_fields(c_int64, "index minor board nvlinks_down"),
        *_fields(c_int64, "lock_min_mhz lock_max_mhz application_mem_mhz application_sm_mhz limit_mw"),
        *_fields(c_int64, "memory_lock_min_mhz memory_lock_max_mhz display"),
        *_fields(c_int64, "controller_limit_mw power_profiles power_smoothing more_reasons pid_count"),
        ("processes", Listed * MAX_PIDS),
        *_fields(c_int64, "nonsense gpm_stuck ignores_settings calls hung_calls clock_listings use_readings"),
        ("advanced_ns", c_int64),
        ("totals", c_double * QUANTITIES),
    )


class NodeState(Structure):
    _fields_ = (
        *_fields(c_int64, "count init_code open_sessions gpm_allocations setters_until_kill kill_after"),
        ("cards", CardState * MAX_GPUS),
    )


def _model(name, architecture, clocks_mhz, mem_mhz, limits_w, pcie_generation, lacks="", **others):
    lowest_mhz, top_mhz, step_mhz = clocks_mhz
    return {
        "name": name.encode(),
        "unsupported": lacks.encode(),
        "architecture": architecture,
        "brand": 2,
        "lowest_mhz": lowest_mhz,
        "top_mhz": top_mhz,
        "step_mhz": step_mhz,
        "default_mhz": top_mhz,
        "boost_mhz": top_mhz,
        "counter_pct": 100,
        "mem_mhz": mem_mhz,
        "lowest_mem_mhz": mem_mhz,
        "min_limit_mw": limits_w[0] * 1000,
        "default_limit_mw": limits_w[1] * 1000,
        "pcie_generation": pcie_generation,
        **others,
    }


_OLD = "GetTotalEnergyConsumption SetGpuLockedClocks ResetGpuLockedClocks GetMigMode"
_GEFORCE = "SetApplicationsClocks ResetApplicationsClocks GetMigMode GetMaxCustomerBoostClock"
_H100 = ("NVIDIA H100 80GB HBM3", 9, (345, 1980, 15), 2619, (200, 700), 5)

MODELS = {
    "h100": _model(*_H100, has_gpm=1, nvlinks=18, lowest_mem_mhz=1593),
    "l40s": _model("NVIDIA L40S", 8, (210, 2520, 15), 9001, (100, 350), 4, "GetMigMode", lowest_mem_mhz=405),
    "h200": _model("NVIDIA H200", *_H100[1:3], 3201, *_H100[4:], has_gpm=1, nvlinks=18),
    "b200": _model("NVIDIA B200", 10, (120, 1965, 15), 3996, (200, 1000), 5, has_gpm=1, nvlinks=18),
    "gb10": _model(
        "NVIDIA GB10",
        *(10, (208, 3003, 13), 0, (100, 100), 1),
        "GetPowerManagementLimitConstraints GetPowerManagementDefaultLimit GetEnforcedPowerLimit "
        "GetSupportedMemoryClocks GetMaxCustomerBoostClock GetMigMode",
        default_mhz=2418,
        boost_mhz=2418,
    ),
    "a100": _model(
        "NVIDIA A100-SXM4-40GB", 7, (210, 1410, 15), 1215, (100, 400), 4, default_mhz=1095, nvlinks=12
    ),
    "gh200": _model("NVIDIA GH200 480GB", *_H100[1:], has_gpm=1, c2c_links=10),
    "mig": _model(
        *_H100, "GetUtilizationRates GetEncoderUtilization GetDecoderUtilization GetProcessUtilization", mig=1
    ),
    "v100": _model("Tesla V100-SXM2-32GB", 5, (135, 1530, 15), 877, (150, 300), 3, "GetMigMode", nvlinks=6),
    "p100": _model("Tesla P100-PCIE-16GB", 4, (544, 1328, 14), 715, (125, 250), 3, _OLD),
    "k80": _model("Tesla K80", 2, (563, 875, 13), 2505, (100, 149), 3, _OLD, multi_gpu_board=1),
    "rtx2080ti": _model(
        "NVIDIA GeForce RTX 2080 Ti",
        *(6, (300, 2100, 15), 7000, (100, 250), 3, _GEFORCE),
        brand=5,
        lowest_mem_mhz=405,
    ),
    "gtx1080ti": _model(
        "NVIDIA GeForce GTX 1080 Ti", 4, (139, 1911, 4), 5505, (125, 250), 3, f"{_OLD} {_GEFORCE}", brand=5
    ),
    "vgpu": _model(
        "GRID A100-20C",
        *(7, (210, 1410, 15), 1215, (400, 400), 4),
        f"{_OLD} GetPowerUsage GetFieldValues GetTemperature GetPowerManagementLimitConstraints",
        virtualization=2,
    ),
}

# Shaped after the H100 traces in tests/data/traces.
WORK = {
    "empty": Work(power_share=0.17),
    "idle": Work(power_share=0.17),
    "video": Work(decoder_pct=60, power_share=0.2),
    "spin": Work(busy_pct=100, sm_pct=18, power_share=0.2, knee_share=1),
    "compute": Work(busy_pct=100, sm_pct=97, pipe_pct=85, dram_pct=12, power_share=0.95, knee_share=1),
    "memory": Work(busy_pct=100, sm_pct=98, pipe_pct=3, dram_pct=74, power_share=0.7, knee_share=0.55),
    "pcie": Work(busy_pct=100, dram_pct=2, pcie_share=0.85, power_share=0.19, knee_share=0.3),
    "nvlink": Work(busy_pct=100, sm_pct=12, dram_pct=8, nvlink_share=0.8, power_share=0.3, knee_share=0.45),
    "c2c": Work(busy_pct=100, dram_pct=8, c2c_share=0.8, power_share=0.22, knee_share=0.3),
}
