/* The OpenMP threads that the host's calling thread has already, such as PyTorch's.
 *
 * After each of the host's parallel regions they spin on their cores for many milliseconds. Workers of our own would
 * get half of each core at best, so jobs run on those threads instead. We link no OpenMP runtime, and never leave one
 * with threads that it did not have: GCC's ends the process if it cannot start one, and hangs after a fork. */
#ifndef MOE_BASE_TEAM_HOST_TEAM_H
#define MOE_BASE_TEAM_HOST_TEAM_H

#include <stdint.h>
#include <sys/types.h>

#define CPU_WORKER_NAME "moe-worker" /* tells our threads from the host's */

/* What is known of one calling thread's team. Start it as zeros, and set `size` to 0 for another thread. */
typedef struct cpu_host_team {
    uint32_t size; /* with the calling thread; 0 while none has been found */
    pid_t last_member;
    int64_t used_ns;
    int64_t next_look_ns;
    void (*parallel)(void (*member)(void *), void *context, unsigned threads, unsigned flags);
    int (*max_threads)(void);
    int (*level)(void);
    int (*thread_num)(void);
    int (*num_threads)(void);
    int (*initial_device)(void);
    int (*release_threads)(int kind, int device);
} cpu_host_team;

/* The size of the team, if `parallel` may now be called with it; otherwise 0. Now and then it looks for one. */
uint32_t cpu_host_team_size(cpu_host_team *team, int64_t now_ns);

#endif
