#include "gpu.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

struct launch {
    launch *next;
    kernel *run;
    size_t bytes;
    max_align_t argument[];
};

typedef struct launch_list {
    launch *first;
    launch *last;
} launch_list;

struct stream {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    launch_list queue;
    launch_list captured;
    uint64_t launched;
    uint64_t completed;
    bool is_capturing;
    bool closes;
};

typedef struct event {
    stream *of;
    uint64_t launched;
} event;

static stream *shared_stream;

uint64_t wall_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static void *run_queue(void *context)
{
    stream *self = context;
    pthread_mutex_lock(&self->lock);
    while (self->queue.first || !self->closes) {
        launch *next = self->queue.first;
        if (!next) {
            pthread_cond_wait(&self->changed, &self->lock);
            continue;
        }
        self->queue.first = next->next;
        pthread_mutex_unlock(&self->lock);
        next->run(next->argument);
        free(next);
        pthread_mutex_lock(&self->lock);
        self->completed++;
        pthread_cond_broadcast(&self->changed);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

stream *stream_open(void)
{
    stream *self = calloc(1, sizeof *self);
    if (!self || pthread_mutex_init(&self->lock, NULL) || pthread_cond_init(&self->changed, NULL) ||
        pthread_create(&self->thread, NULL, run_queue, self))
        abort();
    pthread_setname_np(self->thread, "emulated-gpu");
    return self;
}

void stream_close(stream *self)
{
    pthread_mutex_lock(&self->lock);
    self->closes = true;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
    pthread_join(self->thread, NULL);
    free(self);
}

static void open_shared(void)
{
    shared_stream = stream_open();
}

static stream *lock(stream *self)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!self) {
        pthread_once(&once, open_shared);
        self = shared_stream;
    }
    pthread_mutex_lock(&self->lock);
    return self;
}

void stream_launch(stream *self, kernel *run, const void *argument, size_t bytes)
{
    launch *added = malloc(sizeof *added + bytes);
    if (!added)
        abort();
    *added = (launch){NULL, run, bytes};
    memcpy(added->argument, argument, bytes);
    self = lock(self);
    launch_list *list = self->is_capturing ? &self->captured : &self->queue;
    *(list->first ? &list->last->next : &list->first) = added;
    list->last = added;
    self->launched += !self->is_capturing;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
}

static event record_event(stream *self)
{
    self = lock(self);
    const event now = {self, self->launched};
    pthread_mutex_unlock(&self->lock);
    return now;
}

static void await_event(const void *argument)
{
    const event *awaited = argument;
    stream *of = lock(awaited->of);
    while (of->completed < awaited->launched)
        pthread_cond_wait(&of->changed, &of->lock);
    pthread_mutex_unlock(&of->lock);
}

void stream_wait(stream *self)
{
    const event now = record_event(self);
    await_event(&now);
}

void emulated_synchronize(void)
{
    stream_wait(NULL);
}

void stream_follow(stream *self, stream *leader)
{
    const event now = record_event(leader);
    if (self != leader)
        stream_launch(self, await_event, &now, sizeof now);
}

void stream_begin_capture(stream *self)
{
    self = lock(self);
    self->is_capturing = true;
    self->captured = (launch_list){0};
    pthread_mutex_unlock(&self->lock);
}

launch *stream_end_capture(stream *self)
{
    self = lock(self);
    self->is_capturing = false;
    launch *graph = self->captured.first;
    pthread_mutex_unlock(&self->lock);
    return graph;
}

bool stream_is_capturing(stream *self)
{
    self = lock(self);
    const bool is_capturing = self->is_capturing;
    pthread_mutex_unlock(&self->lock);
    return is_capturing;
}

void stream_replay(stream *self, const launch *graph)
{
    for (; graph; graph = graph->next)
        stream_launch(self, graph->run, graph->argument, graph->bytes);
}

void graph_free(launch *graph)
{
    while (graph) {
        launch *next = graph->next;
        free(graph);
        graph = next;
    }
}
