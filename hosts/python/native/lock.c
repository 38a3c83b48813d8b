/* Keeps a mutable layer's runs and changes apart, also in a child that was forked while other threads were at them. */
#include "native.h"

/* Between this process and the one that loaded the module. */
static unsigned forks;

static void count_fork(void)
{
    forks++;
}

bool lock_watch_forks(void)
{
    return pthread_atfork(NULL, NULL, count_fork) == 0 || PyErr_NoMemory();
}

void lock_open(layer_lock *lock)
{
    /* By default, threads that keep running the layer would keep a change waiting for ever. */
    pthread_rwlockattr_t attributes;
    pthread_rwlockattr_init(&attributes);
    pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
    pthread_rwlock_init(&lock->shared, &attributes);
    pthread_rwlockattr_destroy(&attributes);
    lock->forks = forks;
}

void lock_close(layer_lock *lock)
{
    if (lock->forks == forks)
        pthread_rwlock_destroy(&lock->shared);
}

bool lock_inherit(layer_lock *lock)
{
    if (lock->forks == forks)
        return true;
    if (lock->is_changing)
        return refuse(MOE_ERROR_ARGUMENT, "this process was forked while another thread was changing the layer, so it "
                                          "has only a part of that change; load the layer again");
    lock_open(lock); /* the threads that held it do not exist here */
    return true;
}

void lock_begin_change(layer_lock *lock)
{
    pthread_rwlock_wrlock(&lock->shared);
    lock->is_changing = true;
}

void lock_end_change(layer_lock *lock)
{
    lock->is_changing = false;
    pthread_rwlock_unlock(&lock->shared);
}
