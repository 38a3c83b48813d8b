/* The parts of the emulated GPU. Its memory is the host's. */
#ifndef EMULATED_GPU_H
#define EMULATED_GPU_H

#include "controls.h"
#include "moe/cache_plugin.h"

#include <stdbool.h>

/* The C library would otherwise free a thread's variables on another thread, in a way that TSan takes for a race. */
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))

MOE_API extern emulated_settings emulated_controls;
extern const moe_host *emulated_host;
extern const moe_device_table emulated_devices;
extern const moe_cache_table emulated_cache;

/* ---- stream.c: a thread that runs kernels in order. NULL stands for a stream that all devices share. ---- */

typedef struct stream stream;
typedef struct launch launch;
typedef void kernel(const void *argument);

stream *stream_open(void);
void stream_close(stream *self);

/* Copies the argument. */
void stream_launch(stream *self, kernel *run, const void *argument, size_t bytes);
void stream_wait(stream *self);
void stream_follow(stream *self, stream *leader);

/* Between these two, launches are kept in a list, which the second returns. */
void stream_begin_capture(stream *self);
launch *stream_end_capture(stream *self);
bool stream_is_capturing(stream *self);
void stream_replay(stream *self, const launch *graph);
void graph_free(launch *graph);

/* Waits for the shared stream, for a test that has no other way to. */
MOE_API void emulated_synchronize(void);

uint64_t wall_ns(void);

#endif
