#include "base/team/team.h"

#include "base/affinity.h"
#include "base/numeric.h"
#include "base/team/float_mode.h"
#include "base/team/host_team.h"
#include "base/team/lanes.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    MOST_TEAMS = 16, /* so many callers at once have workers; with more, the cores are taken anyway */

    /* Handing out a job and collecting it moves a few cache lines between cores, which takes about this long. */
    LEAST_SHARED_NS = 4000,
    LEAST_UNIT_NS =
        1000, /* of the items that are claimed together; taking them from another lane takes a third of it */
    MOST_CLAIM_NS = 1000000, /* so that a worker with a small share of its core holds little back */
    MOST_UNITS = 1 << 20,

    /* Waking a worker takes up to 100 us, which is a small part of any longer pause between a host's calls. */
    WORKER_SPIN_NS = 2000000,
    YIELD_INTERVAL_NS = 50000, /* a spinning worker offers its core to others, though not within a run's short gaps */
    WORKER_IDLE_SECONDS = 1,   /* then it ends, so that a process that has stopped using us has none of our threads */
    /* A claim that takes longer may have lost its core. The caller then sleeps, which frees one. */
    CALLER_SPIN_NS = 200000,
    RESTART_INTERVAL_NS = 1000000000, /* after the system has refused a thread */

    /* See `account`. */
    FIRST_CREDIT_NS = 1000000, /* pays for waking the workers for a run's short first steps */
    MOST_CREDIT_NS = 30000000, /* several time slices, so that a rare stall on an idle machine changes nothing */
    REST_PER_LOSS = 8,         /* so losses add at most an eighth to the time that one thread takes */
    LONGEST_REST_NS = 1000000000,
    /* A caller that seems slower than this many times the job's estimate has probably been descheduled. */
    MOST_SLOWDOWN = 4
};

/* What sharing jobs has lately saved the caller, less the time that it has waited. In debt, it rests from sharing. */
typedef struct account {
    int64_t balance_ns; /* beyond FIRST_CREDIT_NS */
    int64_t rests_until_ns;
} account;

/* A thread that takes part in a team's jobs. */
typedef struct participant {
    uint32_t lane;
    uint32_t fillings; /* of the lanes, when it last looked in them */
} participant;

#define CALLER_SLEEPS (UINT32_C(1) << 31)

/* Teams are static, so a worker that comes late never touches freed memory. */
typedef struct team {
    cpu_lanes lanes;                                       /* whoever holds units may read `job` and `units` */
    _Alignas(CPU_APART_BYTES) _Atomic uint32_t unfinished; /* units, and CALLER_SLEEPS; a futex */
    _Alignas(CPU_APART_BYTES) cpu_job job;
    uint32_t units;

    _Alignas(CPU_APART_BYTES) _Atomic uint32_t workers;
    _Atomic uint64_t workers_lanes; /* a bit for each that a worker has taken as its own */
    _Atomic uint32_t wanted_workers;
    _Atomic uint32_t workers_sleep;  /* a futex */
    _Atomic clockid_t series_caller; /* holds the team through a series on the host's threads; otherwise 0 */

    _Alignas(CPU_APART_BYTES) _Atomic clockid_t caller; /* the last thread to take the team */
    atomic_bool is_taken;
    /* The rest is for the thread that has taken it. */
    uint32_t threads;
    participant own;
    uint32_t own_units; /* of the present job, and how long they took */
    int64_t own_ns;
    int64_t next_start_ns;
    account with_workers;
    account with_host;
    cpu_host_team host;
    moe_cpus cpus;
} team;

static team teams[MOST_TEAMS];

/* A forked child has none of the workers, nor the other callers. */
static void forget_teams(void)
{
    memset(teams, 0, sizeof teams);
}

__attribute__((constructor)) static void watch_for_forks(void)
{
    pthread_atfork(NULL, NULL, forget_teams);
}

int64_t cpu_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void relax(void)
{
#if defined(__SSE2__)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* False if the time ran out. */
static bool sleep_while(_Atomic uint32_t *word, uint32_t value, const struct timespec *limit)
{
    return syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, limit, NULL, 0) == 0 || errno != ETIMEDOUT;
}

static void wake_all(_Atomic uint32_t *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

/* ---- Any thread's share of a job ---- */

static uint32_t count_lanes(const team *self)
{
    return MOE_MIN(self->threads, (uint32_t)CPU_MOST_LANES);
}

static bool has_new_job(const team *self, const participant *who)
{
    const uint32_t fillings = atomic_load(&self->lanes.fillings);
    return fillings != who->fillings && fillings % 2 == 0;
}

static void run_items(const cpu_job *job, uint64_t first, uint64_t end)
{
    const uint64_t mode = cpu_set_float_mode(job->flush_subnormals ? CPU_FLOATS_FLUSHING : CPU_FLOATS_STANDARD);
    job->task(job->context, first, end);
    cpu_set_float_mode(mode);
}

/* Returns the units that it did. */
static uint32_t do_share(team *self, participant *who)
{
    const cpu_job *job = &self->job;
    uint32_t units = 0;
    who->fillings = atomic_load(&self->lanes.fillings);
    for (cpu_units claimed; cpu_claim_units(&self->lanes, who->lane, &claimed); units += claimed.end - claimed.first)
        run_items(job, job->count * claimed.first / self->units, job->count * claimed.end / self->units);
    if (units && atomic_fetch_sub(&self->unfinished, units) == (units | CALLER_SLEEPS))
        wake_all(&self->unfinished);
    return units;
}

/* ---- Workers ---- */

static bool leaves_as_surplus(team *self)
{
    uint32_t workers = atomic_load(&self->workers);
    return workers > atomic_load(&self->wanted_workers) &&
           atomic_compare_exchange_strong(&self->workers, &workers, workers - 1);
}

/* False if no job came. One of the host's threads stops as soon as its series has ended. */
static bool spin_for_job(team *self, const participant *who, bool is_member)
{
    const int64_t start = cpu_now_ns();
    for (int64_t now = start, yielded = start; !has_new_job(self, who); now = cpu_now_ns()) {
        if (is_member ? !atomic_load(&self->series_caller) : now - start > WORKER_SPIN_NS)
            return false;
        if (now - yielded > YIELD_INTERVAL_NS) {
            sched_yield();
            yielded = now;
        }
        relax();
    }
    return true;
}

static bool sleep_for_job(team *self, const participant *who)
{
    atomic_store(&self->workers_sleep, 1);
    return has_new_job(self, who) ||
           sleep_while(&self->workers_sleep, 1, &(struct timespec){.tv_sec = WORKER_IDLE_SECONDS});
}

/* The last that is free, since the caller and the host's threads have the first. Failing that 0, and it shares one. */
static uint32_t take_lane(team *self)
{
    uint32_t lane = count_lanes(self) - 1;
    while (lane > 0 && atomic_fetch_or(&self->workers_lanes, UINT64_C(1) << lane) >> lane & 1)
        lane--;
    return lane;
}

static void *work(void *context)
{
    team *self = context;
    const uint32_t own_lane = take_lane(self);
    participant who = {.lane = own_lane ? own_lane : (uint32_t)syscall(SYS_gettid) % count_lanes(self)};
    for (;;) {
        const bool has_job = spin_for_job(self, &who, false);
        if (leaves_as_surplus(self))
            break;
        if (has_job) {
            do_share(self, &who);
        } else if (!sleep_for_job(self, &who)) {
            atomic_fetch_sub(&self->workers, 1);
            break;
        }
    }
    atomic_fetch_and(&self->workers_lanes, ~(UINT64_C(1) << own_lane));
    return NULL;
}

/* The host's signals are for its own threads, but for those that a thread brings on itself. */
static sigset_t block_signals(void)
{
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGPROF};
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t i = 0; i < MOE_COUNT_OF(faults); i++)
        sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    return before;
}

static void want_workers(team *self, uint32_t count, int64_t now)
{
    if (atomic_load(&self->wanted_workers) != count)
        atomic_store(&self->wanted_workers, count);
    if (atomic_load(&self->workers) >= count || now < self->next_start_ns)
        return;
    moe_allowed_cpus(&self->cpus);
    const sigset_t signals = block_signals();
    for (uint32_t missing = count - MOE_MIN(atomic_load(&self->workers), count); missing > 0; missing--) {
        pthread_t thread;
        atomic_fetch_add(&self->workers, 1);
        if (!moe_start_thread(&thread, &self->cpus, work, self)) {
            atomic_fetch_sub(&self->workers, 1);
            self->next_start_ns = now + RESTART_INTERVAL_NS;
            break;
        }
        pthread_setname_np(thread, CPU_WORKER_NAME);
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &signals, NULL);
}

/* ---- The caller ---- */

static bool take(team *self)
{
    return !atomic_exchange_explicit(&self->is_taken, true, memory_order_acquire);
}

static void release(team *self)
{
    atomic_store_explicit(&self->is_taken, false, memory_order_release);
}

/* A free team that suits the caller, or else one without workers. */
static team *adopt_team(uint32_t threads)
{
    moe_cpus cpus;
    moe_allowed_cpus(&cpus);
    for (size_t i = 0; i < (size_t)2 * MOST_TEAMS; i++) {
        team *each = &teams[i % MOST_TEAMS];
        if (!take(each))
            continue;
        if (i >= MOST_TEAMS && atomic_load(&each->workers) == 0) {
            each->threads = threads;
            each->cpus = cpus;
            each->with_workers = each->with_host = (account){0};
        }
        if (each->threads == threads && CPU_EQUAL_S(sizeof cpus.sets, each->cpus.sets, cpus.sets))
            return each;
        release(each);
    }
    return NULL;
}

/* Thread-local storage would be simpler, but in a plugin glibc allocates it late, and aborts if that fails. */
static team *take_team(uint32_t threads)
{
    clockid_t caller = 0; /* unlike a pthread_t, it is not given to the very next thread */
    pthread_getcpuclockid(pthread_self(), &caller);
    for (team *each = teams; each < teams + MOST_TEAMS; each++) {
        if (atomic_load(&each->caller) != caller)
            continue;
        if (atomic_load(&each->series_caller) == caller)
            return each;
        if (!take(each))
            continue;
        if (atomic_load(&each->caller) == caller && each->threads == threads)
            return each;
        release(each);
    }
    team *adopted = adopt_team(threads);
    if (adopted) {
        atomic_store(&adopted->caller, caller);
        adopted->host.size = 0;
    }
    return adopted;
}

static void do_own_share(team *self)
{
    const int64_t start = cpu_now_ns();
    self->own_units = do_share(self, &self->own);
    self->own_ns = cpu_now_ns() - start;
}

static void do_members_share(void *context)
{
    team *self = context;
    const uint32_t member = (uint32_t)self->host.thread_num();
    if (member == 0)
        do_own_share(self);
    else if (member < self->threads)
        do_share(self, &(participant){.lane = member % CPU_MOST_LANES});
}

static void wait_for_others(team *self)
{
    for (const int64_t start = cpu_now_ns(); atomic_load(&self->unfinished) != 0; relax()) {
        if (cpu_now_ns() - start < CALLER_SPIN_NS)
            continue;
        for (uint32_t left; (left = atomic_fetch_or(&self->unfinished, CALLER_SLEEPS) & ~CALLER_SLEEPS);)
            sleep_while(&self->unfinished, left | CALLER_SLEEPS, NULL);
        return;
    }
}

static void book_gain(account *book, int64_t gain_ns, int64_t now)
{
    book->balance_ns = MOE_MIN(book->balance_ns + gain_ns, MOST_CREDIT_NS);
    if (book->balance_ns < -FIRST_CREDIT_NS)
        *book = (account){.rests_until_ns = now + MOE_MIN(-book->balance_ns * REST_PER_LOSS, LONGEST_REST_NS)};
}

static void settle(account *book, const team *self, int64_t start)
{
    const int64_t now = cpu_now_ns();
    const double estimate = self->job.nanoseconds / self->units;
    const double unit_ns =
        self->own_units ? MOE_MIN((double)self->own_ns / self->own_units, estimate * MOST_SLOWDOWN) : estimate;
    const int64_t saved = (int64_t)(unit_ns * (self->units - self->own_units));
    const int64_t waited = now - start - self->own_ns;
    book_gain(book, saved - waited, now);
}

static uint32_t host_members(team *self, int64_t now)
{
    return now < self->with_host.rests_until_ns ? 0 : cpu_host_team_size(&self->host, now);
}

/* False if the caller had better do the job alone. */
static bool share(team *self, const cpu_job *job)
{
    const int64_t now = cpu_now_ns();
    const bool in_series = atomic_load(&self->series_caller) != 0;
    const uint32_t members = in_series ? self->host.size : host_members(self, now);
    if (!members && now < self->with_workers.rests_until_ns && job->nanoseconds < CPU_LONG_JOB_NS)
        return false;
    const uint32_t workers = self->threads - MOE_MIN(MOE_MAX(members, 1), self->threads);
    want_workers(self, workers, now);

    const int64_t start = cpu_now_ns();
    self->job = *job;
    self->units = (uint32_t)MOE_MIN((uint64_t)job->nanoseconds / LEAST_UNIT_NS, MOE_MIN(job->count, MOST_UNITS));
    atomic_store_explicit(&self->unfinished, self->units, memory_order_relaxed);
    cpu_fill_lanes(&self->lanes, count_lanes(self), self->units,
                   (uint32_t)(self->units * (double)MOST_CLAIM_NS / job->nanoseconds));
    if (workers && atomic_load(&self->workers_sleep) && atomic_exchange(&self->workers_sleep, 0))
        wake_all(&self->workers_sleep);
    if (members && !in_series)
        self->host.parallel(do_members_share, self, members, 0);
    else
        do_own_share(self);
    wait_for_others(self);
    settle(members ? &self->with_host : &self->with_workers, self, start);
    return true;
}

void cpu_parallel_for(uint32_t threads, const cpu_job *job)
{
    team *self = threads > 1 && job->count > 1 && job->nanoseconds >= LEAST_SHARED_NS ? take_team(threads) : NULL;
    const bool is_done = self && share(self, job);
    if (self && !atomic_load(&self->series_caller))
        release(self);
    if (!is_done && job->count)
        run_items(job, 0, job->count);
}

/* ---- A series of jobs in one of the host's parallel regions ---- */

typedef struct series {
    team *self;
    void (*jobs)(const void *context);
    const void *context;
    int64_t jobs_ns;
} series;

static void take_part_in_series(void *context)
{
    series *run = context;
    team *self = run->self;
    const uint32_t member = (uint32_t)self->host.thread_num();
    if (member == 0) {
        const int64_t start = cpu_now_ns();
        run->jobs(run->context);
        run->jobs_ns = cpu_now_ns() - start;
        atomic_store(&self->series_caller, 0);
    }
    participant who = {.lane = member % CPU_MOST_LANES};
    while (member > 0 && member < self->threads && spin_for_job(self, &who, true))
        do_share(self, &who);
}

void cpu_job_series(uint32_t threads, double nanoseconds, void (*jobs)(const void *context), const void *context)
{
    team *self = threads > 1 && nanoseconds >= LEAST_SHARED_NS ? take_team(threads) : NULL;
    const uint32_t members = self ? host_members(self, cpu_now_ns()) : 0;
    if (members) {
        series run = {self, jobs, context, 0};
        const int64_t start = cpu_now_ns();
        atomic_store(&self->series_caller, atomic_load(&self->caller));
        self->host.parallel(take_part_in_series, &run, members, 0);
        const int64_t now = cpu_now_ns();
        book_gain(&self->with_host, run.jobs_ns - (now - start), now);
    }
    if (self)
        release(self);
    if (!members)
        jobs(context);
}
