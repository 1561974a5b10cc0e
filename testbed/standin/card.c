/* A card that answers to its clock: just enough physics to tell classes apart and to feel a cap.
 *
 * It cannot use the simulator in dvfsd/sim, which is Python and whose cards live in one process. This library is
 * loaded in place of NVIDIA's, below pynvml, by several processes at once. They must all see the same cards, and
 * a card must keep its setting when the process that made it is killed. So a card is plain data in a shared file. */
#include "card.h"

#include <stddef.h>
#include <sys/param.h>
#include <time.h>

static const double FLOOR_POWER_SHARE = 0.10; /* What a card draws at any clock. */
static const double MEMORY_POWER_SHARE = 0.07; /* The part of that which follows the memory clock. */
static const double NVLINK_BYTES_S = 25e9, C2C_BYTES_S = 45e9;

const size_t node_size = sizeof(struct node);

int64_t given_ns;

int64_t now_ns(void) {
    if (given_ns) return given_ns;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static int is_empty(const struct card *card) {
    int empty = !card->work.busy_pct;
    for (int i = 0; i < card->pid_count; i++) empty &= card->processes[i].lists == GRAPHICS_LIST;
    return empty;
}

/* An empty card lets its GDDR memory rest, unless a lock holds its SM clock up. Those with fine counters have
 * HBM, which keeps its clock. */
int64_t card_mem_mhz(const struct card *card) {
    int rests = is_empty(card) && !card->model.has_gpm && card->lock_min_mhz <= card->model.lowest_mhz;
    if (card->memory_lock_max_mhz && !card->ignores_settings)
        return rests ? card->memory_lock_min_mhz : card->memory_lock_max_mhz;
    return rests ? card->model.lowest_mem_mhz : card->model.mem_mhz;
}

static double power_mw_at(const struct card *card, int64_t mhz) {
    double clock = (double)mhz / card->model.top_mhz;
    double share = FLOOR_POWER_SHARE + (card->work.power_share - FLOOR_POWER_SHARE) * clock * clock;
    if (card->memory_lock_max_mhz) share -= MEMORY_POWER_SHARE * (1 - (double)card_mem_mhz(card) / card->model.mem_mhz);
    return share * card->model.default_limit_mw;
}

static int64_t requested_mhz(const struct card *card) {
    int empty = is_empty(card);
    if (card->ignores_settings) return empty ? card->model.lowest_mhz : card->model.top_mhz;
    if (card->lock_max_mhz) return empty ? card->lock_min_mhz : MIN(card->lock_max_mhz, card->model.boost_mhz);
    if (empty) return card->model.lowest_mhz;
    int boosts = card->work.busy_pct && card->application_sm_mhz == card->model.default_mhz;
    return boosts ? card->model.boost_mhz : card->application_sm_mhz;
}

int64_t card_enforced_mw(const struct card *card) {
    return card->controller_limit_mw ? MIN(card->limit_mw, card->controller_limit_mw) : card->limit_mw;
}

int card_power_limited(const struct card *card) {
    return !card->ignores_settings && power_mw_at(card, requested_mhz(card)) > card_enforced_mw(card);
}

int64_t card_sm_mhz(const struct card *card) {
    int64_t mhz = requested_mhz(card);
    if (card_power_limited(card))
        while (mhz > card->model.lowest_mhz && power_mw_at(card, mhz) > card_enforced_mw(card))
            mhz -= card->model.step_mhz;
    return mhz;
}

double card_rate(const struct card *card, int quantity) {
    const struct work *work = &card->work;
    int64_t mhz = card_sm_mhz(card);
    double clock = (double)mhz / card->model.top_mhz;
    double speed = clock < work->knee_share ? clock / work->knee_share : 1;
    double pcie_bytes_s = 2e9 * (1 << card->model.pcie_generation) * work->pcie_share * speed;
    switch (quantity) {
    case POWER_MW: return power_mw_at(card, mhz);
    case GRAPHICS: return work->sm_pct ? work->busy_pct : 0; /* A copy engine alone does not count. */
    case SM: return work->sm_pct;
    case PIPE: return work->pipe_pct * speed / clock;
    case DRAM: return work->dram_pct * speed;
    case PCIE_TX: return 1e6 + pcie_bytes_s / 16;
    case PCIE_RX: return 1e6 + pcie_bytes_s;
    case NVLINK: return card->model.nvlinks * NVLINK_BYTES_S * work->nvlink_share * speed;
    default: return card->model.c2c_links * C2C_BYTES_S * work->c2c_share * speed;
    }
}

/* The time since the last advance. The file may come from another boot, whose clock was further on. */
static double seconds_between(int64_t from_ns, int64_t to_ns) {
    return from_ns && from_ns < to_ns ? (to_ns - from_ns) / 1e9 : 0;
}

double card_total(const struct card *card, int quantity) {
    return card->totals[quantity] + card_rate(card, quantity) * seconds_between(card->advanced_ns, now_ns());
}

/* Call before the rates change. The exchange keeps two processes from adding the same stretch. */
void card_advance(struct card *card) {
    int64_t now = now_ns();
    double seconds = seconds_between(__atomic_exchange_n(&card->advanced_ns, now, __ATOMIC_SEQ_CST), now);
    for (int quantity = 0; quantity < QUANTITIES; quantity++)
        card->totals[quantity] += card_rate(card, quantity) * seconds;
}
