#include "base/team/host_team.h"

#include "base/affinity.h"
#include "base/numeric.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    MOST_MEMBERS = 1024,
    /* A look reads a file for each thread of the process, in about 10 us each. These hold looks to 1% of the time. */
    LOOK_INTERVAL_NS = 20000000,
    LOOK_INTERVAL_PER_THREAD_NS = 1000000,
    /* After such a pause, the host may have released its team or made it smaller. That ends its last member. */
    PAUSE_NS = 1000000000,
    FAILED_TRIAL_INTERVAL_NS = 2000000000, /* a trial that fails starts and ends two teams of threads */
    /* Of /proc/PID/stat. */
    STATE_FIELD = 3,
    FLAGS_FIELD = 9,
    THREADS_FIELD = 20,
    FORKED_WITHOUT_EXEC = 0x40,
    OMP_PAUSE_SOFT = 1
};

typedef struct task_stat {
    bool is_running;
    bool is_ours;
    unsigned long flags;
    unsigned long threads;
} task_stat;

/* The host's, the calling one among them. */
typedef struct running_threads {
    pid_t ids[MOST_MEMBERS];
    uint32_t count;
    _Atomic uint32_t members; /* those that turn out to be of the caller's team */
    const cpu_host_team *team;
    _Atomic pid_t last_member;
} running_threads;

/* The flag in /proc also knows of a fork before we were loaded, but some sandboxes do not set it. */
static bool is_forked;

static void note_fork(void)
{
    is_forked = true;
}

__attribute__((constructor)) static void watch_for_forks(void)
{
    is_forked = pthread_atfork(NULL, NULL, note_fork) != 0;
}

/* Zeros if it cannot be read. */
static task_stat read_stat(const char *path)
{
    char text[512] = "";
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    const bool is_read = file >= 0 && read(file, text, sizeof text - 1) > 0;
    if (file >= 0)
        close(file);
    task_stat found = {.is_ours = strstr(text, "(" CPU_WORKER_NAME ")") != NULL};
    const char *field = is_read ? strrchr(text, ')') : NULL;
    for (int number = STATE_FIELD; field && (field = strchr(field, ' ')); number++) {
        field++;
        if (number == STATE_FIELD)
            found.is_running = *field == 'R';
        else if (number == FLAGS_FIELD)
            found.flags = strtoul(field, NULL, 10);
        else if (number == THREADS_FIELD)
            found.threads = strtoul(field, NULL, 10);
    }
    return found;
}

static void list_running_threads(running_threads *list)
{
    DIR *tasks = opendir("/proc/self/task");
    if (!tasks)
        return;
    for (const struct dirent *entry; list->count < MOST_MEMBERS && (entry = readdir(tasks));) {
        char path[64];
        const long id = strtol(entry->d_name, NULL, 10);
        (void)snprintf(path, sizeof path, "/proc/self/task/%ld/stat", id);
        const task_stat task = read_stat(path);
        if (task.is_running && !task.is_ours)
            list->ids[list->count++] = (pid_t)id;
    }
    closedir(tasks);
}

/* Of several runtimes, the one that the host's own code binds to is the global one. The handle is never closed. */
static bool find_runtime(cpu_host_team *team)
{
    void *runtime = moe_open_loaded_openmp();
    if (!runtime)
        return false;
    if (dlsym(RTLD_DEFAULT, "GOMP_parallel"))
        runtime = RTLD_DEFAULT;
    *(void **)&team->parallel = dlsym(runtime, "GOMP_parallel"); /* LLVM's and Intel's runtimes have it too */
    *(void **)&team->max_threads = dlsym(runtime, "omp_get_max_threads");
    *(void **)&team->level = dlsym(runtime, "omp_get_level");
    *(void **)&team->thread_num = dlsym(runtime, "omp_get_thread_num");
    *(void **)&team->num_threads = dlsym(runtime, "omp_get_num_threads");
    *(void **)&team->initial_device = dlsym(runtime, "omp_get_initial_device");
    *(void **)&team->release_threads = dlsym(runtime, "omp_pause_resource");
    return team->parallel && team->max_threads && team->level && team->thread_num && team->num_threads &&
           team->initial_device && team->release_threads;
}

static void *pass_gate(void *gate)
{
    pthread_mutex_lock(gate);
    pthread_mutex_unlock(gate);
    return NULL;
}

static bool can_start_threads(uint32_t count)
{
    pthread_t threads[MOST_MEMBERS];
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    uint32_t started = 0;
    pthread_mutex_lock(&gate);
    while (started < count && pthread_create(&threads[started], NULL, pass_gate, &gate) == 0)
        started++;
    pthread_mutex_unlock(&gate);
    for (uint32_t i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    return started == count;
}

static void check_in(void *context)
{
    running_threads *seen = context;
    const long id = syscall(SYS_gettid);
    for (uint32_t i = 0; i < seen->count; i++)
        seen->members += seen->ids[i] == id;
    if (seen->team->thread_num() + 1 == seen->team->num_threads())
        seen->last_member = (pid_t)id;
}

/* The threads that are running could be any others, such as a BLAS library's. No call tells whether a team exists, so
 * this runs one region and sees who comes. In case that starts threads, it first makes sure that the system gives them,
 * and afterwards has them ended. */
static bool are_the_team(const cpu_host_team *team, uint32_t size, running_threads *seen, unsigned long threads_before)
{
    if (!can_start_threads(size - 1))
        return false;
    team->parallel(check_in, seen, size, 0);
    if (seen->members > 1)
        return true;
    if (read_stat("/proc/self/stat").threads > threads_before)
        team->release_threads(OMP_PAUSE_SOFT, team->initial_device()); /* not the host's offload devices */
    return false;
}

static void look_for_team(cpu_host_team *team, int64_t now_ns)
{
    team->next_look_ns = now_ns + LOOK_INTERVAL_NS;
    if (!find_runtime(team) || team->level() > 0)
        return;
    const uint32_t size = (uint32_t)team->max_threads();
    const task_stat process = read_stat("/proc/self/stat");
    if (size < 2 || size > MOST_MEMBERS || process.threads < size || process.flags & FORKED_WITHOUT_EXEC)
        return;
    team->next_look_ns = now_ns + MOE_MAX(LOOK_INTERVAL_NS, (int64_t)process.threads * LOOK_INTERVAL_PER_THREAD_NS);
    running_threads seen = {.team = team};
    list_running_threads(&seen);
    if (seen.count < size)
        return;
    if (are_the_team(team, size, &seen, process.threads)) {
        team->size = size;
        team->last_member = seen.last_member;
    } else {
        team->next_look_ns = now_ns + FAILED_TRIAL_INTERVAL_NS;
    }
}

/* Looking again would start a thread beside each of the host's, and one of ours if any of those is asleep. */
static bool is_still_there(const cpu_host_team *team, int64_t now_ns)
{
    return (uint32_t)team->max_threads() == team->size &&
           (now_ns - team->used_ns <= PAUSE_NS || syscall(SYS_tgkill, getpid(), team->last_member, 0) == 0);
}

uint32_t cpu_host_team_size(cpu_host_team *team, int64_t now_ns)
{
    if (is_forked)
        return 0;
    if (team->size && !is_still_there(team, now_ns))
        team->size = 0;
    if (!team->size && now_ns >= team->next_look_ns)
        look_for_team(team, now_ns);
    if (!team->size || team->level() > 0)
        return 0;
    team->used_ns = now_ns;
    return team->size;
}
