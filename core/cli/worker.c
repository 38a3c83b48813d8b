#include "worker.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    PATIENCE_SECONDS = 300 /* the longest case takes seconds, even where a driver must first compile its kernels */
};

void worker_send(FILE *channel, json_object *message)
{
    fprintf(channel, "%s\n", json_object_to_json_string_ext(message, JSON_C_TO_STRING_PLAIN));
    fflush(channel);
    json_object_put(message);
    alarm(PATIENCE_SECONDS);
}

static _Noreturn void work(worker_task *task, void *context, int descriptor)
{
    FILE *channel = fdopen(descriptor, "w");
    signal(SIGALRM, SIG_DFL);
    alarm(PATIENCE_SECONDS);
    if (channel)
        task(context, channel);
    progress_erase();
    _exit(channel ? EXIT_SUCCESS : EXIT_FAILURE);
}

static void listen_to(FILE *channel, worker_listener *listen, void *context)
{
    char *line = NULL;
    for (size_t room = 0; getline(&line, &room, channel) > 0;) {
        json_object *message = json_tokener_parse(line); /* NULL if the child died in the middle of it */
        if (message)
            listen(context, message);
        json_object_put(message);
    }
    free(line);
}

static moe_status wait_for(pid_t child, moe_error *error)
{
    int status = 0;
    if (waitpid(child, &status, 0) < 0)
        return report(error, MOE_ERROR_IO, "cannot wait for a process: %s", strerror(errno));
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM)
        return report(error, MOE_ERROR_DEVICE, "it was stopped after %d seconds", PATIENCE_SECONDS);
    if (WIFSIGNALED(status))
        return report(error, MOE_ERROR_DEVICE, "the process ended with signal %d (%s)", WTERMSIG(status),
                      strsignal(WTERMSIG(status)));
    if (WEXITSTATUS(status) != EXIT_SUCCESS)
        return report(error, MOE_ERROR_DEVICE, "the process ended with status %d", WEXITSTATUS(status));
    return MOE_OK;
}

moe_status worker_run(worker_task *task, worker_listener *listen, void *context, moe_error *error)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return report(error, MOE_ERROR_IO, "cannot make a pipe: %s", strerror(errno));
    signal(SIGCHLD, SIG_DFL); /* if whoever started us ignores it, the child's status is lost */
    fflush(NULL);
    FILE *channel = fdopen(ends[0], "r");
    const pid_t child = channel ? fork() : -1;
    if (child == 0) {
        close(ends[0]);
        work(task, context, ends[1]);
    }
    if (child < 0)
        report(error, MOE_ERROR_IO, "cannot start a process: %s", strerror(errno));
    close(ends[1]);
    if (!channel) {
        close(ends[0]);
        return MOE_ERROR_IO;
    }
    listen_to(channel, listen, context);
    fclose(channel);
    return child < 0 ? MOE_ERROR_IO : wait_for(child, error);
}
