/* Running a program, and collecting what it writes. */
#ifndef MOE_TESTS_SUPPORT_PROCESS_H
#define MOE_TESTS_SUPPORT_PROCESS_H

typedef struct process {
    int status; /* the exit status, or 128 plus the signal that ended it */
    char *out;
    char *err;
    double cpu_seconds;
} process;

enum {
    PROCESS_TERMINAL = 1 << 0,   /* standard error is a terminal */
    PROCESS_OUTPUT_FULL = 1 << 1 /* standard output is /dev/full */
};

/* Blocks until the program ends. It inherits the environment. `argv` ends with NULL. */
process process_run(const char *const *argv, int flags);
void process_free(process *ended);

#endif
