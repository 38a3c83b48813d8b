/* It never calls the device's runtime, so nothing that the host does there can hold it up. */
#include "cache/worker.h"

#include "base/affinity.h"
#include "base/error.h"
#include "base/numeric.h"
#include "base/team/host_team.h"
#include "cache/parts.h"

#include <signal.h>
#include <time.h>

/* A device cannot wake a thread. So the worker spins through the pauses between tokens, then naps, and when the model
 * has fallen idle looks in once a millisecond. */
#define SPIN_NS INT64_C(20000000)
#define YIELD_INTERVAL_NS 50000
#define SHORT_NAP_NS 100000
#define IDLE_NS INT64_C(1000000000)
#define LONG_NAP_NS 1000000

/* These hold only until the first steps have been timed: what the two sides take before their first byte, and their
 * bytes in a nanosecond. */
static const double FIRST_LINK_START_NS = 15000;
static const double FIRST_CPU_START_NS = 10000;
static const double FIRST_LINK_RATE = 25;
static const double FIRST_THREAD_RATE = 5;
/* A timing removes this share of a cost's error, and counts as at most so many times the cost. */
static const double LEARNING_RATE = 0.125;
static const double MOST_SURPRISE = 2;
/* After a longer pause the CPU's other threads may be asleep. Learning from such a step would make the CPU seem slow,
 * and so make the pauses longer still. */
#define AWAKE_NS 1500000
/* A side that gets no work is not timed, so its cost falls a little each time until it is tried again. */
static const double UNTRIED_DISCOUNT = 0.999;
/* The device waits for so many times the expected time, and for a time slice of the scheduler's on top. */
static const double PATIENCE = 4;
static const double LEAST_PATIENCE_US = 5000;
static const double MOST_PATIENCE_US = 1e6;

static int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* The least change that would do so, as in a normalized least-mean-squares filter. */
static void learn(moe_cost *cost, double work, double measured)
{
    const double expected = moe_cost_of(*cost, work);
    const double change = LEARNING_RATE * (fmin(measured, expected * MOST_SURPRISE) - expected) / (1 + work * work);
    cost->start = fmax(cost->start + change, 0);
    cost->each = fmax(cost->each + change * work, cost->each / MOST_SURPRISE);
}

static void discount(moe_cost *cost)
{
    const double least_ns = 1;
    cost->start *= UNTRIED_DISCOUNT;
    cost->each = fmax(cost->each * UNTRIED_DISCOUNT, least_ns);
}

static moe_cost *cpu_cost(moe_pool *pool, uint32_t num_tokens)
{
    return &pool->cpu_ns[31 - __builtin_clz(num_tokens)];
}

static moe_costs costs_of(const moe_bank *bank, const moe_cache_report *report)
{
    moe_pool *pool = bank->pool;
    const double bytes = (double)pool->share.kind.expert_host_bytes;
    const moe_waves waves = moe_pool_waves(pool, report->num_tokens, report->ask == MOE_ASK_HELP);
    if (pool->link_ns.each == 0) {
        pool->link_ns = (moe_cost){FIRST_LINK_START_NS, bytes / FIRST_LINK_RATE};
        for (int i = 0; i < MOE_BATCH_CLASSES; i++)
            pool->cpu_ns[i] =
                (moe_cost){FIRST_CPU_START_NS, bytes / (FIRST_THREAD_RATE * bank->cache->cpu->info.compute_units)};
    }
    return (moe_costs){.link = pool->link_ns,
                       .cpu = report->ask == MOE_ASK_HELP ? *cpu_cost(pool, report->num_tokens) : (moe_cost){0},
                       .capacity = waves.count * waves.experts};
}

/* Computes the pairs of the misses that the order left out. */
static moe_status compute(const moe_bank *bank, const moe_cache_report *report, const moe_cache_board *board)
{
    const moe_mailbox *box = &bank->pool->mailbox;
    const moe_experts_config *experts = &bank->host_op.experts;
    bool is_ours[MOE_MAX_EXPERTS];
    memset(is_ours, 0, experts->num_experts);
    for (uint32_t i = 0; i < report->num_uses; i++)
        is_ours[report->uses[i].expert] = report->uses[i].slot < 0;
    for (uint32_t i = 0; i < board->num_moves; i++)
        is_ours[board->moves[i].expert] = false;
    for (uint32_t pair = 0; pair < report->num_tokens * experts->top_k; pair++) {
        if (box->experts[pair] >= 0 && !is_ours[box->experts[pair]])
            box->experts[pair] = -1;
    }
    const moe_op_args args =
        MOE_INIT(moe_op_args, .num_tokens = report->num_tokens, .input = box->input, .output = box->output,
                 .expert_ids = box->experts, .expert_weights = box->weights, .workspace = box->workspace,
                 .num_threads = atomic_load_explicit(&bank->cache->cpu_threads, memory_order_relaxed));
    moe_error ignored;
    return bank->host_op.backend->plugin.run(bank->host_prepared, &args, &ignored);
}

/* False if the CPU's backend failed. The report is then left unfinished, so that the link steps in. */
static bool answer(const moe_bank *bank, const moe_cache_report *report, moe_cache_board *board, uint32_t number)
{
    moe_pool *pool = bank->pool;
    const moe_costs costs = costs_of(bank, report);
    double work = 0;
    const uint32_t moves = moe_policy_order(&pool->policy, &costs, board->moves, &work);
    const bool computes = moves < pool->policy.num_misses;
    const double patience_us = LEAST_PATIENCE_US + PATIENCE * moe_cost_of(costs.cpu, work) / 1000;
    board->num_moves = moves;
    board->patience_us = computes ? (uint32_t)fmin(patience_us, MOST_PATIENCE_US) : 0;
    if (!computes) {
        if (report->ask == MOE_ASK_HELP)
            discount(cpu_cost(pool, report->num_tokens));
        __atomic_store_n(&board->finished, number, __ATOMIC_RELEASE);
    }
    __atomic_store_n(&board->ordered, number, __ATOMIC_RELEASE);
    if (!computes)
        return true;
    const int64_t start = now_ns();
    if (compute(bank, report, board) != MOE_OK)
        return false;
    const int64_t end = now_ns();
    if (start - bank->cache->computed_ns < AWAKE_NS || end - start > AWAKE_NS)
        learn(cpu_cost(pool, report->num_tokens), work, (double)(end - start));
    bank->cache->computed_ns = end;
    if (!moves)
        discount(&pool->link_ns);
    return true;
}

static moe_bank *bank_numbered(const moe_cache *cache, uint32_t number)
{
    return number < cache->num_banks ? cache->banks[number] : NULL;
}

static void serve(moe_cache *cache, moe_cache_board *board, uint32_t number)
{
    const moe_cache_report *report = &board->reports[number % MOE_CACHE_REPORTS];
    pthread_mutex_lock(&cache->lock);
    const moe_bank *timed = report->timed_experts ? bank_numbered(cache, report->timed_bank) : NULL;
    if (timed)
        learn(&timed->pool->link_ns, report->timed_experts, (double)report->timed_ns);
    const moe_bank *bank = bank_numbered(cache, report->bank);
    if (bank)
        moe_policy_observe(&bank->pool->policy, bank->row, report->num_tokens, report->uses, report->num_uses);
    const bool is_awaited =
        bank && report->ask != MOE_ASK_NOTHING && __atomic_load_n(&board->abandoned, __ATOMIC_ACQUIRE) != number;
    if (!is_awaited || answer(bank, report, board, number))
        __atomic_store_n(&board->finished, number, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&cache->lock);
}

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* False if the worker is to stop. */
static bool await_report(const moe_cache *cache, const moe_cache_board *board, uint32_t finished)
{
    const int64_t start = now_ns();
    for (int64_t yielded = start; __atomic_load_n(&board->posted, __ATOMIC_ACQUIRE) == finished; relax()) {
        const int64_t now = now_ns();
        if (atomic_load_explicit(&cache->stops, memory_order_relaxed))
            return false;
        if (now - start > SPIN_NS) {
            nanosleep(&(struct timespec){.tv_nsec = now - start > IDLE_NS ? LONG_NAP_NS : SHORT_NAP_NS}, NULL);
        } else if (now - yielded > YIELD_INTERVAL_NS) {
            sched_yield();
            yielded = now;
        }
    }
    return true;
}

static void *work(void *context)
{
    moe_cache *cache = context;
    moe_cache_board *board = (moe_cache_board *)cache->board.memory;
    for (uint32_t finished = 0; await_report(cache, board, finished);)
        serve(cache, board, ++finished);
    return NULL;
}

moe_status moe_worker_start(moe_cache *cache, moe_error *error)
{
    /* The host's signals are for its own threads, but for those that a thread brings on itself. */
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGPROF};
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t i = 0; i < MOE_COUNT_OF(faults); i++)
        sigdelset(&blocked, faults[i]);
    moe_cpus cpus;
    moe_allowed_cpus(&cpus);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    cache->has_worker = moe_start_thread(&cache->worker, &cpus, work, cache);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!cache->has_worker)
        return moe_fail(error, MOE_ERROR_MEMORY, "the system refused to start the expert cache's thread");
    pthread_setname_np(cache->worker, CPU_WORKER_NAME);
    return MOE_OK;
}

void moe_worker_stop(moe_cache *cache)
{
    atomic_store(&cache->stops, true);
    if (cache->has_worker)
        pthread_join(cache->worker, NULL);
}
