#include "base/mapping.h"

#include "base/error.h"
#include "base/numeric.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

/* The handler takes this lock. That is safe, as it does so only for a fault of the thread's own reading, and nothing
 * reads a mapping while it holds the lock. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t forks_once = PTHREAD_ONCE_INIT;
static moe_mapping *mappings;

/* A host may set a handler over ours at any time, and that one may end the process before it calls ours, as Python's
 * faulthandler does. So ours is set over it in turn. Each time it is another function, which knows whom it replaced, so
 * a fault that is passed down the chain never goes round in a circle. */
enum {
    MOST_LEVELS = 4
};
static struct sigaction hosts_actions[MOST_LEVELS];
static size_t num_levels; /* those that may still be called */

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void release_lock(void)
{
    pthread_mutex_unlock(&lock);
}

/* A child must not inherit the lock from a thread that it does not have. */
static void prepare_for_forks(void)
{
    (void)pthread_atfork(take_lock, release_lock, release_lock);
}

static moe_mapping *mapping_at(const void *address)
{
    take_lock();
    moe_mapping *mapping = mappings;
    while (mapping && (uintptr_t)address - (uintptr_t)mapping->data >= mapping->bytes)
        mapping = mapping->next;
    release_lock();
    return mapping;
}

/* ---- SIGBUS ---- */

static bool replace_with_zeros(moe_mapping *mapping)
{
    atomic_store(&mapping->is_lost, true);
    return mmap((void *)mapping->data, mapping->bytes, PROT_READ,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) != MAP_FAILED;
}

/* Does what the kernel would have done without us. */
static void pass_on(const struct sigaction *hosts, int number, siginfo_t *info, void *context)
{
    if (hosts->sa_handler == SIG_IGN && info->si_code <= 0)
        return;
    const bool is_fatal = hosts->sa_handler == SIG_DFL || hosts->sa_handler == SIG_IGN;
    if (is_fatal || hosts->sa_flags & SA_RESETHAND)
        (void)signal(number, SIG_DFL);
    if (is_fatal)
        (void)raise(number);
    else if (hosts->sa_flags & SA_SIGINFO)
        hosts->sa_sigaction(number, info, context);
    else
        hosts->sa_handler(number);
}

static void on_bus_error(size_t level, int number, siginfo_t *info, void *context)
{
    const int hosts_errno = errno;
    moe_mapping *mapping = info->si_code == BUS_ADRERR ? mapping_at(info->si_addr) : NULL;
    const bool is_mended = mapping && replace_with_zeros(mapping);
    errno = hosts_errno;
    if (!is_mended)
        pass_on(&hosts_actions[level], number, info, context);
}

#define HANDLER(level)                                                                                                 \
    static void handler_##level(int number, siginfo_t *info, void *context)                                            \
    {                                                                                                                  \
        on_bus_error(level, number, info, context);                                                                    \
    }
HANDLER(0)
HANDLER(1)
HANDLER(2)
HANDLER(3)
static void (*const handlers[MOST_LEVELS])(int, siginfo_t *, void *) = {handler_0, handler_1, handler_2, handler_3};

/* MOST_LEVELS if it is none of ours. */
static size_t level_of(const struct sigaction *action)
{
    size_t level = 0;
    while (level < MOST_LEVELS && action->sa_sigaction != handlers[level])
        level++;
    return level;
}

static void install_handler(void)
{
    struct sigaction current;
    if (sigaction(SIGBUS, NULL, &current) != 0)
        return;
    if (level_of(&current) < MOST_LEVELS) {
        num_levels = level_of(&current) + 1;
        return;
    }
    /* A host that has put back what it had before has dropped all that lay over it. */
    size_t level = 0;
    while (level < num_levels && current.sa_handler != SIG_DFL && current.sa_handler != hosts_actions[level].sa_handler)
        level++;
    if (level == MOST_LEVELS)
        return;
    hosts_actions[level] = current;
    const struct sigaction ours = {.sa_sigaction = handlers[level],
                                   .sa_mask = current.sa_mask,
                                   .sa_flags =
                                       SA_SIGINFO | SA_ONSTACK | (current.sa_flags & (SA_NODEFER | SA_RESTART))};
    num_levels = level + (sigaction(SIGBUS, &ours, NULL) == 0);
}

static void remove_handler(void)
{
    struct sigaction current;
    const size_t level = sigaction(SIGBUS, NULL, &current) == 0 ? level_of(&current) : MOST_LEVELS;
    if (level < MOST_LEVELS && sigaction(SIGBUS, &hosts_actions[level], NULL) == 0)
        num_levels = level;
}

void moe_guard_mappings(void)
{
    pthread_once(&forks_once, prepare_for_forks);
    take_lock();
    if (mappings)
        install_handler();
    release_lock();
}

/* ---- Mappings ---- */

bool moe_mapping_open(moe_mapping *mapping, int file, const struct stat *facts, const char *path)
{
    *mapping = (moe_mapping){.path = path, .facts = *facts};
    if (facts->st_size == 0)
        return true;
    const void *data = mmap(NULL, (size_t)facts->st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (data == MAP_FAILED)
        return false;
    mapping->data = data;
    mapping->bytes = (size_t)facts->st_size;
    pthread_once(&forks_once, prepare_for_forks);
    take_lock();
    install_handler();
    mapping->next = mappings;
    mappings = mapping;
    release_lock();
    return true;
}

void moe_mapping_close(moe_mapping *mapping)
{
    if (!mapping->data)
        return;
    take_lock();
    moe_mapping **place = &mappings;
    while (*place != mapping)
        place = &(*place)->next;
    *place = mapping->next;
    if (!mappings)
        remove_handler();
    release_lock();
    munmap((void *)mapping->data, mapping->bytes);
    mapping->data = NULL;
}

static bool same_time(struct timespec one, struct timespec other)
{
    return one.tv_sec == other.tv_sec && one.tv_nsec == other.tv_nsec;
}

static bool same_file(const struct stat *one, const struct stat *other)
{
    return one->st_dev == other->st_dev && one->st_ino == other->st_ino;
}

bool moe_same_contents(const struct stat *before, const struct stat *after)
{
    /* A writer can set the modification time back, but not the change time. That one also moves for reasons that leave
     * the contents alone, of which these can be seen. */
    const bool is_explained = before->st_mode != after->st_mode || before->st_nlink != after->st_nlink ||
                              before->st_uid != after->st_uid || before->st_gid != after->st_gid;
    return same_file(before, after) && before->st_size == after->st_size &&
           same_time(before->st_mtim, after->st_mtim) && (same_time(before->st_ctim, after->st_ctim) || is_explained);
}

moe_status moe_file_changed(const char *path, moe_error *error)
{
    return moe_fail(error, MOE_ERROR_IO, "%s: the file has changed since it was opened; open it again", path);
}

moe_status moe_mapping_confirm(const moe_mapping *mapping, moe_error *error)
{
    /* A file that was deleted, or replaced by renaming another over it, lives on in its mapping. */
    struct stat now;
    if (stat(mapping->path, &now) == 0 && same_file(&mapping->facts, &now) && !moe_same_contents(&mapping->facts, &now))
        return moe_file_changed(mapping->path, error);
    if (atomic_load(&mapping->is_lost))
        return moe_fail(error, MOE_ERROR_IO, "%s: cannot read: the file was cut short, or its storage failed",
                        mapping->path);
    return MOE_OK;
}

static moe_status finish_address(const void *address, moe_finished_files *files, moe_error *error)
{
    const moe_mapping *mapping = address ? mapping_at(address) : NULL;
    for (size_t i = 0; mapping && i < MOE_COUNT_OF(files->recent); i++)
        if (files->recent[i] == mapping)
            return MOE_OK;
    if (!mapping)
        return MOE_OK;
    files->recent[files->count++ % MOE_COUNT_OF(files->recent)] = mapping;
    /* The pages stay in the system's cache, so reading them again costs no disk access. */
    (void)madvise((void *)mapping->data, mapping->bytes, MADV_DONTNEED);
    return moe_mapping_confirm(mapping, error);
}

moe_status moe_finish_reading(const moe_matrix *matrix, moe_finished_files *files, moe_error *error)
{
    const void *const parts[] = {matrix->codes.data, matrix->scales.data, matrix->zeros.data, matrix->bias.data,
                                 matrix->group_map};
    for (size_t i = 0; i < MOE_COUNT_OF(parts); i++)
        MOE_TRY(finish_address(parts[i], files, error));
    return MOE_OK;
}
