/* The stand-in's state, which lives in a shared file. state.py mirrors this layout. */
#include <stdint.h>

enum { MAX_GPUS = 72, MAX_FAULTS = 8, MAX_PIDS = 16, HANG = -1, FOR_EVER = -1 };

/* The lists that a process is on, as bits. */
enum { COMPUTE_LIST = 1, GRAPHICS_LIST = 2, MPS_LIST = 4 };

/* The quantities that a card adds up over time. */
enum { POWER_MW, GRAPHICS, SM, PIPE, DRAM, PCIE_TX, PCIE_RX, NVLINK, C2C, QUANTITIES };

struct model {
    char name[96];
    char unsupported[512]; /* Calls that answer NOT_SUPPORTED, without their "nvmlDevice". */
    int64_t driver;        /* Its branch. Each card has its own, so that one daemon can meet several. */
    int64_t architecture, brand, mig, virtualization, has_gpm, multi_gpu_board;
    int64_t lowest_mhz, top_mhz, step_mhz, default_mhz, boost_mhz, mem_mhz;
    int64_t lowest_mem_mhz;
    int64_t counter_pct; /* The share of the energy that its counter shows. */
    int64_t shows_lock;  /* Whether its clock range follows a lock, which is not known of real cards. */
    int64_t min_limit_mw, default_limit_mw;
    int64_t pcie_generation, nvlinks, c2c_links;
};

/* What the work does at the top clock. */
struct work {
    double busy_pct, sm_pct, pipe_pct, dram_pct, decoder_pct;
    double pcie_share, nvlink_share, c2c_share; /* Of each link's capacity. */
    double power_share;                         /* Of the default limit. */
    double knee_share;                          /* Of the top clock: below it, the work slows in step. */
};

struct fault {
    char call[48]; /* Applies to every call whose name contains this. */
    int64_t code, times;
};

struct listed {
    int64_t pid, lists, memory_mib, use_pct;
};

struct card {
    struct model model;
    struct work work;
    struct fault faults[MAX_FAULTS];
    char uuid[96];
    int64_t index, minor, board, nvlinks_down;
    int64_t lock_min_mhz, lock_max_mhz, application_mem_mhz, application_sm_mhz, limit_mw;
    int64_t memory_lock_min_mhz, memory_lock_max_mhz, display;
    int64_t controller_limit_mw, power_profiles, power_smoothing, more_reasons;
    int64_t pid_count;
    struct listed processes[MAX_PIDS];
    int64_t nonsense, gpm_stuck, ignores_settings;
    int64_t calls, hung_calls, clock_listings, use_readings;
    int64_t advanced_ns;
    double totals[QUANTITIES];
};

struct node {
    int64_t count, init_code, open_sessions, gpm_allocations;
    int64_t setters_until_kill, kill_after;
    struct card cards[MAX_GPUS];
};

extern int64_t given_ns; /* Unless it is 0, this is the time for the calls of this process. */
int64_t now_ns(void);
int64_t card_enforced_mw(const struct card *card);
int64_t card_sm_mhz(const struct card *card);
int64_t card_mem_mhz(const struct card *card);
int card_power_limited(const struct card *card);
double card_rate(const struct card *card, int quantity);
double card_total(const struct card *card, int quantity);
void card_advance(struct card *card);
