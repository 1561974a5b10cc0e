/* A stand-in libnvidia-ml.so.1 for the real pynvml to load. Its cards live in the file that DVFSD_STANDIN
 * names, so their settings outlive the process, and every setter call is appended to that file's ".writes".
 * card.c models the cards, and says why dvfsd/sim cannot. */
#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "card.h"

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE, DRIVER_NOT_LOADED = 9 };
enum { FUNCTION_NOT_FOUND = 13, VERSION_MISMATCH = 25, DEPRECATED = 26, AMPERE = 7, HOPPER = 9, BLACKWELL = 10 };
enum { CLOCK_MEM = 2, TYPE_UINT = 1, TYPE_ULONGLONG = 3, REASON_IDLE = 0x1, REASON_POWER_CAP = 0x4 };
typedef unsigned uint;

static struct node *node;
static char node_path[PATH_MAX];
static int sessions;

#define ADD(counter, amount) __atomic_add_fetch(&(counter), amount, __ATOMIC_SEQ_CST)

/* Sessions. */

int nvmlInitWithFlags(uint flags) {
    const char *path = getenv("DVFSD_STANDIN");
    if (!path) return DRIVER_NOT_LOADED;
    if (strcmp(path, node_path)) { /* The last test's node stays mapped: a thread may still be inside it. */
        int file = open(path, O_RDWR);
        if (file < 0) return DRIVER_NOT_LOADED;
        node = mmap(NULL, sizeof *node, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
        snprintf(node_path, sizeof node_path, "%s", path);
        sessions = 0;
    }
    if (node->init_code) return node->init_code;
    ADD(sessions, 1);
    ADD(node->open_sessions, 1);
    return OK;
}

int nvmlShutdown(void) {
    if (!sessions) return UNINITIALIZED;
    ADD(sessions, -1);
    ADD(node->open_sessions, -1);
    return OK;
}

int nvmlSystemGetDriverVersion(char *version, uint size) {
    snprintf(version, size, "%d.0-standin", node && node->count ? (int)node->cards[0].model.driver : 580);
    return sessions ? OK : UNINITIALIZED;
}

int nvmlDeviceGetCount_v2(uint *count) {
    if (!sessions) return UNINITIALIZED;
    *count = node->count;
    return OK;
}

/* What a driver's branch lacks. Real drivers are known to drop only the application clocks; dropping the old
 * temperature call too is the worst that its deprecation in the header allows. */
static int driver_refusal(int64_t driver, const char *call) {
    if (driver < 570 && (strstr(call, "TemperatureV") || strstr(call, "PowerProfile"))) return FUNCTION_NOT_FOUND;
    if (driver < 570 && strstr(call, "CurrentClockFreqs")) return FUNCTION_NOT_FOUND;
    if (driver >= 590 && (strstr(call, "ApplicationsClock") || !strcmp(call, "nvmlDeviceGetTemperature")))
        return DEPRECATED;
    return OK;
}

/* Every call on a card starts here, where its injected faults take effect. */
static int enter(struct card *card, const char *call) {
    if (!sessions) return UNINITIALIZED;
    ADD(card->calls, 1);
    for (struct fault *fault = card->faults; fault < card->faults + MAX_FAULTS; fault++) {
        if (!fault->times || !strstr(call, fault->call)) continue;
        if (fault->code != HANG) {
            if (fault->times != FOR_EVER) ADD(fault->times, -1);
            return fault->code;
        }
        ADD(card->hung_calls, 1);
        while (__atomic_load_n(&fault->times, __ATOMIC_SEQ_CST)) usleep(10000);
        ADD(card->hung_calls, -1);
    }
    int refusal = driver_refusal(card->model.driver, call);
    if (refusal) return refusal;
    int locks_memory = card->model.architecture >= AMPERE && card->model.architecture != HOPPER;
    if (strstr(call, "MemoryLockedClocks") && !locks_memory) return NOT_SUPPORTED;
    return strstr(card->model.unsupported, call + strlen("nvmlDevice")) ? NOT_SUPPORTED : OK;
}

#define ENTER(card) \
    do { \
        int code = enter(card, __func__); \
        if (code) return code; \
    } while (0)

int nvmlDeviceGetHandleByIndex_v2(uint index, struct card **card) {
    if (!sessions) return UNINITIALIZED;
    if (index >= node->count) return INVALID_ARGUMENT;
    *card = &node->cards[index];
    return enter(*card, __func__);
}

/* Reads. */

#define GETTER(name, body, ...) \
    int nvmlDeviceGet##name(struct card *card, __VA_ARGS__) { \
        ENTER(card); \
        body; \
        return OK; \
    }
#define NUMBER(name, value) GETTER(name, *out = (value), uint *out)
#define NUMBER_OF_KIND(name, value) GETTER(name, *out = (value), uint kind, uint *out)
#define CLOCK(name, mem_mhz, sm_mhz) NUMBER_OF_KIND(name, kind == CLOCK_MEM ? (mem_mhz) : (sm_mhz))
#define PAIR(name, first, second) GETTER(name, (*a = (first), *b = (second)), uint *a, uint *b)
#define TEXT(name, text) GETTER(name, snprintf(out, size, "%s", text), char *out, uint size)
#define SANE(value) (card->nonsense ? 4000000000u : (uint)(value))
#define CELSIUS SANE(30 + 40 * card_rate(card, POWER_MW) / card->model.default_limit_mw)

TEXT(UUID, card->uuid)
TEXT(Name, card->model.name)
NUMBER(Index, card->index)
NUMBER(MinorNumber, card->minor)
NUMBER(BoardId, card->board)
NUMBER(MultiGpuBoard, card->model.multi_gpu_board)
NUMBER(Architecture, card->model.architecture)
NUMBER(Brand, card->model.brand)
NUMBER(VirtualizationMode, card->model.virtualization)
NUMBER(MaxPcieLinkGeneration, card->model.pcie_generation)
NUMBER(MaxPcieLinkWidth, 16)
NUMBER(DisplayActive, card->display)
NUMBER(PowerUsage, SANE(card_rate(card, POWER_MW)))
NUMBER(PowerManagementLimit, card->limit_mw)
NUMBER(EnforcedPowerLimit, card_enforced_mw(card))
NUMBER(PowerManagementDefaultLimit, card->model.default_limit_mw)
NUMBER_OF_KIND(Temperature, CELSIUS)
GETTER(TemperatureV, version_sensor_value[2] = CELSIUS, uint *version_sensor_value)
NUMBER_OF_KIND(PcieThroughput,
               (given_ns ? 0 : usleep(21000), SANE(card_rate(card, kind ? PCIE_RX : PCIE_TX) / 1000)))
CLOCK(ClockInfo, card_mem_mhz(card), SANE(card_sm_mhz(card)))
CLOCK(MaxClockInfo, card->model.mem_mhz, card->model.top_mhz)
CLOCK(MaxCustomerBoostClock, card->model.mem_mhz, card->model.boost_mhz)
CLOCK(ApplicationsClock, card->application_mem_mhz, card->application_sm_mhz)
CLOCK(DefaultApplicationsClock, card->model.mem_mhz, card->model.default_mhz)
PAIR(MigMode, card->model.mig, card->model.mig)
PAIR(PowerManagementLimitConstraints, card->model.min_limit_mw, card->model.default_limit_mw)
PAIR(EncoderUtilization, 0, 200000)
PAIR(DecoderUtilization, card->work.decoder_pct, 200000)
GETTER(TotalEnergyConsumption, *out = card_total(card, POWER_MW) * card->model.counter_pct / 100, uint64_t *out)

static uint64_t reasons(const struct card *card) {
    return card->more_reasons | (card_power_limited(card) ? REASON_POWER_CAP : card->pid_count ? 0 : REASON_IDLE);
}

GETTER(CurrentClocksEventReasons, *out = reasons(card), uint64_t *out)
GETTER(CurrentClocksThrottleReasons, *out = reasons(card), uint64_t *out)

struct clock_freqs {
    uint version;
    char text[2048];
};

int nvmlDeviceGetCurrentClockFreqs(struct card *card, struct clock_freqs *out) {
    ENTER(card);
    int shown = card->model.shows_lock && card->lock_max_mhz;
    snprintf(out->text, sizeof out->text, "nvclock=%d, nvclockmin=%d, nvclockmax=%d, nvclockeditable=0",
             (int)card_sm_mhz(card), (int)(shown ? card->lock_min_mhz : card->model.lowest_mhz),
             (int)(shown ? card->lock_max_mhz : card->model.top_mhz));
    return OK;
}

struct pci_info {
    char legacy_bus_id[16];
    uint domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};

GETTER(PciInfo_v3, sprintf(out->bus_id, "00000000:%02X:00.0", (uint)(0x10 + card->index)), struct pci_info *out)

int nvmlDeviceGetUtilizationRates(struct card *card, uint rates[2]) {
    ENTER(card);
    rates[0] = SANE(card->work.busy_pct);
    rates[1] = SANE(fmin(100, round(1.28 * card_rate(card, DRAM)))); /* It saturates, as a real card's does. */
    return OK;
}

int nvmlDeviceGetNvLinkState(struct card *card, uint link, uint *active) {
    ENTER(card);
    if (link >= card->model.nvlinks) return card->model.nvlinks ? INVALID_ARGUMENT : NOT_SUPPORTED;
    *active = link >= card->nvlinks_down;
    return OK;
}

/* NVML's way with lists: a caller with too little room learns how much it needs. */
static int fit(uint *room, uint needed) {
    int code = *room < needed ? INSUFFICIENT_SIZE : OK;
    *room = needed;
    return code;
}

int nvmlDeviceGetSupportedMemoryClocks(struct card *card, uint *count, uint *mhz) {
    ADD(card->clock_listings, 1);
    ENTER(card);
    if (fit(count, card->model.lowest_mem_mhz == card->model.mem_mhz ? 1 : 2)) return INSUFFICIENT_SIZE;
    mhz[0] = card->model.lowest_mem_mhz; /* The driver promises no order. */
    mhz[*count - 1] = card->model.mem_mhz;
    return OK;
}

int nvmlDeviceGetSupportedGraphicsClocks(struct card *card, uint mem_mhz, uint *count, uint *mhz) {
    ENTER(card);
    const struct model *model = &card->model;
    uint all = model->step_mhz ? (model->top_mhz - model->lowest_mhz) / model->step_mhz + 1 : 0;
    if (fit(count, mem_mhz == model->mem_mhz ? all : all / 2)) return INSUFFICIENT_SIZE;
    for (uint i = 0; i < *count; i++) mhz[i] = model->lowest_mhz + (i + *count / 2) % *count * model->step_mhz;
    return OK;
}

struct process {
    uint pid;
    uint64_t memory;
    uint gpu_instance, compute_instance;
};

static int list_processes(const struct card *card, int list, uint *count, struct process *out) {
    struct process found[MAX_PIDS];
    uint needed = 0;
    for (const struct listed *each = card->processes; each < card->processes + card->pid_count; each++)
        if (each->lists & list) found[needed++] = (struct process){each->pid, each->memory_mib << 20, UINT_MAX, UINT_MAX};
    if (fit(count, needed)) return INSUFFICIENT_SIZE;
    if (needed) memcpy(out, found, needed * sizeof *out);
    return OK;
}

#define PROCESSES(name, list) GETTER(name, return list_processes(card, list, count, out), uint *count, struct process *out)

PROCESSES(ComputeRunningProcesses_v3, COMPUTE_LIST)
PROCESSES(ComputeRunningProcesses_v2, COMPUTE_LIST)
PROCESSES(GraphicsRunningProcesses_v3, GRAPHICS_LIST)
PROCESSES(GraphicsRunningProcesses_v2, GRAPHICS_LIST)
PROCESSES(MPSComputeRunningProcesses_v3, MPS_LIST)
PROCESSES(MPSComputeRunningProcesses_v2, MPS_LIST)

struct process_use {
    uint pid;
    uint64_t wall_us;
    uint sm_pct, memory_pct, encoder_pct, decoder_pct;
};

/* As on an H200 with driver 580, a process that did no work is absent. The use given is the present one. */
int nvmlDeviceGetProcessUtilization(struct card *card, struct process_use *out, uint *count, uint64_t since_us) {
    ENTER(card);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t now_us = now.tv_sec * 1000000ULL + now.tv_nsec / 1000;
    struct process_use found[MAX_PIDS];
    uint needed = 0;
    for (const struct listed *each = card->processes; each < card->processes + card->pid_count; each++)
        if (each->use_pct) found[needed++] = (struct process_use){.pid = each->pid, .wall_us = now_us, .sm_pct = each->use_pct};
    if (!needed || since_us > now_us) return NOT_FOUND;
    if (fit(count, needed)) return INSUFFICIENT_SIZE;
    memcpy(out, found, needed * sizeof *out);
    ADD(card->use_readings, 1);
    return OK;
}

struct power_profiles {
    uint version, supported[8], requested[8], enforced[8];
};

int nvmlDeviceWorkloadPowerProfileGetCurrentProfiles(struct card *card, struct power_profiles *out) {
    ENTER(card);
    if (out->version != (1 << 24 | sizeof *out)) return VERSION_MISMATCH;
    if (card->model.architecture < BLACKWELL) return NOT_SUPPORTED;
    memcpy(out->enforced, &card->power_profiles, sizeof card->power_profiles);
    return OK;
}

struct field {
    uint id, scope;
    int64_t timestamp, latency;
    uint type, code;
    uint64_t value;
};

static void fill_field(const struct card *card, struct field *field) {
    const struct model *model = &card->model;
    int64_t value = -1;
    field->type = TYPE_UINT;
    if (field->id == 186 && model->architecture >= 5) value = SANE(card_rate(card, POWER_MW));
    int renumbered = 575 <= model->driver && model->driver <= 580; /* As in the first release of 580. */
    if (field->id == 251 && renumbered) value = 7000;              /* The time spent too hot. */
    if (field->id == (renumbered ? 256 : 251) && model->architecture >= BLACKWELL) value = card->power_smoothing;
    if (field->id == 90 && model->nvlinks) value = 25000;
    if (field->id == 170 && model->c2c_links) value = model->c2c_links;
    if (field->id == 172 && model->c2c_links) value = 45000;
    if ((field->id == 138 || field->id == 139) && model->nvlinks) {
        field->type = TYPE_ULONGLONG;
        value = card_total(card, NVLINK) / 1024 / (field->scope == UINT_MAX ? 1 : model->nvlinks);
    }
    field->code = value < 0 ? NOT_SUPPORTED : OK;
    /* A narrow value leaves rubbish in the rest of the union, for a reader that ignores the type. */
    field->value = value < 0 ? 0 : field->type == TYPE_UINT ? 0xDEADULL << 32 | value : (uint64_t)value;
}

GETTER(FieldValues, while (count--) fill_field(card, fields++), int count, struct field *fields)

/* GPM. */

struct gpm_sample {
    const struct card *card;
    int64_t taken_ns;
    double totals[QUANTITIES];
};

struct gpm_request {
    uint version, count;
    struct gpm_sample *older, *newer;
    struct {
        uint id, code;
        double value;
        char *info[3];
    } metrics[];
};

int nvmlGpmQueryDeviceSupport(struct card *card, uint version_and_answer[2]) {
    ENTER(card);
    version_and_answer[1] = card->model.has_gpm;
    return OK;
}

int nvmlGpmSampleAlloc(struct gpm_sample **sample) {
    ADD(node->gpm_allocations, 1);
    *sample = calloc(1, sizeof **sample);
    return OK;
}

int nvmlGpmSampleFree(struct gpm_sample *sample) {
    free(sample);
    return OK;
}

int nvmlGpmSampleGet(struct card *card, struct gpm_sample *sample) {
    ENTER(card);
    if (!card->model.has_gpm) return NOT_SUPPORTED;
    *sample = (struct gpm_sample){.card = card, .taken_ns = now_ns()};
    for (int quantity = 0; quantity < QUANTITIES; quantity++) sample->totals[quantity] = card_total(card, quantity);
    return OK;
}

static double gpm_metric(const struct gpm_sample *older, const struct gpm_sample *newer, uint id) {
    const double MIB = 1 << 20, seconds = (newer->taken_ns - older->taken_ns) / 1e9;
    if (seconds <= 0.02) return id == 10 ? NAN : 0; /* Success all the same, as on a real H100. */
    if (newer->card->gpm_stuck) return 0;
    if (newer->card->nonsense) return id % 2 ? NAN : 1e12;
#define MEAN(quantity) fmax(0, (newer->totals[quantity] - older->totals[quantity]) / seconds)
    switch (id) {
    case 1: return fmin(100, MEAN(GRAPHICS));
    case 2: return MEAN(SM);
    case 3: return MEAN(SM) / 2;
    case 5: return MEAN(PIPE);
    case 10: return MEAN(DRAM);
    case 20: return MEAN(PCIE_TX) / MIB;
    case 21: return MEAN(PCIE_RX) / MIB;
    case 60: case 61: return MEAN(NVLINK) / MIB;
    case 100: case 101: return MEAN(C2C) / MIB;
    default: return 0;
    }
}

int nvmlGpmMetricsGet(struct gpm_request *request) {
    if (!request->older->card || request->older->taken_ns > request->newer->taken_ns) return INVALID_ARGUMENT;
    for (uint i = 0; i < request->count; i++) {
        /* The header does not say how an unknown id fails, so it fails in the worst way. */
        if (request->metrics[i].id >= 98 && request->older->card->model.driver < 575) return INVALID_ARGUMENT;
        request->metrics[i].code = OK;
        request->metrics[i].value = gpm_metric(request->older, request->newer, request->metrics[i].id);
    }
    return OK;
}

/* Writes. */

/* Stores the arguments in `first` and `second`, unless a fault or their own invalidity refuses them. */
static int set(struct card *card, const char *call, int valid, int64_t *first, uint a, int64_t *second, uint b) {
    int fatal = node->setters_until_kill > 0 && ADD(node->setters_until_kill, -1) == 0;
    if (fatal && !node->kill_after) raise(SIGKILL);
    int code = enter(card, call);
    if (!code && !valid) code = INVALID_ARGUMENT;

    char log_path[PATH_MAX + 8];
    snprintf(log_path, sizeof log_path, "%s.writes", node_path);
    int log = open(log_path, O_WRONLY | O_APPEND);
    if (log < 0) abort(); /* A write that left no trace would let a test pass wrongly. */
    dprintf(log, "%d %s %d %u %u\n", (int)card->index, call + strlen("nvmlDevice"), code, a, b);
    close(log);

    if (!code) {
        card_advance(card);
        *first = a;
        if (second) *second = b;
    }
    if (fatal) raise(SIGKILL);
    return code;
}

static int is_listed(const struct model *model, uint mhz) {
    int in_range = model->lowest_mhz <= mhz && mhz <= model->top_mhz;
    return in_range && model->step_mhz && (mhz - model->lowest_mhz) % model->step_mhz == 0;
}

int nvmlDeviceSetGpuLockedClocks(struct card *card, uint min_mhz, uint max_mhz) {
    int valid = min_mhz <= max_mhz && is_listed(&card->model, min_mhz) && is_listed(&card->model, max_mhz);
    return set(card, __func__, valid, &card->lock_min_mhz, min_mhz, &card->lock_max_mhz, max_mhz);
}

int nvmlDeviceResetGpuLockedClocks(struct card *card) {
    return set(card, __func__, 1, &card->lock_min_mhz, 0, &card->lock_max_mhz, 0);
}

int nvmlDeviceSetMemoryLockedClocks(struct card *card, uint min_mhz, uint max_mhz) {
    int valid = card->model.lowest_mem_mhz <= min_mhz && min_mhz <= max_mhz && max_mhz <= card->model.mem_mhz;
    return set(card, __func__, valid, &card->memory_lock_min_mhz, min_mhz, &card->memory_lock_max_mhz, max_mhz);
}

int nvmlDeviceResetMemoryLockedClocks(struct card *card) {
    return set(card, __func__, 1, &card->memory_lock_min_mhz, 0, &card->memory_lock_max_mhz, 0);
}

int nvmlDeviceSetApplicationsClocks(struct card *card, uint mem_mhz, uint sm_mhz) {
    int valid = mem_mhz == card->model.mem_mhz && is_listed(&card->model, sm_mhz);
    return set(card, __func__, valid, &card->application_mem_mhz, mem_mhz, &card->application_sm_mhz, sm_mhz);
}

int nvmlDeviceResetApplicationsClocks(struct card *card) {
    uint mem_mhz = card->model.mem_mhz, sm_mhz = card->model.default_mhz;
    return set(card, __func__, 1, &card->application_mem_mhz, mem_mhz, &card->application_sm_mhz, sm_mhz);
}

int nvmlDeviceSetPowerManagementLimit(struct card *card, uint limit_mw) {
    int valid = card->model.min_limit_mw <= limit_mw && limit_mw <= card->model.default_limit_mw;
    return set(card, __func__, valid, &card->limit_mw, limit_mw, NULL, 0);
}
