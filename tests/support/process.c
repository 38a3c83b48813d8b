#include "support/process.h"

#include "support/files.h"
#include "support/test.h"

#include <fcntl.h>
#include <pty.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static char *take_contents(int file)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    char *contents = file_read(path, NULL);
    close(file);
    return contents;
}

/* Ends when the program has closed its side. */
static void drain_terminal(int terminal, int file)
{
    char chunk[4096];
    for (ssize_t bytes = 0; (bytes = read(terminal, chunk, sizeof chunk)) > 0;)
        assert_int_equal(write(file, chunk, (size_t)bytes), bytes);
    close(terminal);
}

process process_run(const char *const *argv, int flags)
{
    int out = memfd_create("out", MFD_CLOEXEC);
    int err = memfd_create("err", MFD_CLOEXEC);
    int terminal = -1;
    int child_err = err;
    assert_true(out >= 0 && err >= 0);
    if (flags & PROCESS_TERMINAL)
        assert_int_equal(openpty(&terminal, &child_err, NULL, NULL, NULL), 0);

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, child_err, STDERR_FILENO);
    if (flags & PROCESS_OUTPUT_FULL)
        posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/full", O_WRONLY, 0);
    else
        posix_spawn_file_actions_adddup2(&actions, out, STDOUT_FILENO);
    pid_t child = 0;
    assert_int_equal(posix_spawn(&child, argv[0], &actions, NULL, (char *const *)argv, environ), 0);
    posix_spawn_file_actions_destroy(&actions);
    if (flags & PROCESS_TERMINAL) {
        close(child_err);
        drain_terminal(terminal, err);
    }

    int status = 0;
    struct rusage usage;
    assert_int_equal(wait4(child, &status, 0, &usage), child);
    return (process){.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
                     .out = take_contents(out),
                     .err = take_contents(err),
                     .cpu_seconds = (double)(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
                                    (double)(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) * 1e-6};
}

void process_free(process *ended)
{
    free(ended->out);
    free(ended->err);
    *ended = (process){0};
}
