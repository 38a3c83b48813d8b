#include "base/affinity.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    LEAST_STACK_BYTES = 1 << 20, /* the default follows `ulimit -s`, and a run needs about 100 KB */
    MOST_PLACE_CPUS = 1024
};

static int find_openmp(struct dl_phdr_info *object, size_t size, void *path)
{
    (void)size;
    /* GCC's, LLVM's and Intel's. A Python wheel puts a hash after the hyphen. */
    static const char *const starts[] = {"libgomp.", "libgomp-", "libomp.", "libomp-", "libiomp5"};
    const char *slash = strrchr(object->dlpi_name, '/');
    for (size_t i = 0; slash && i < sizeof starts / sizeof *starts; i++) {
        if (strncmp(slash + 1, starts[i], strlen(starts[i])) == 0)
            return snprintf(path, PATH_MAX, "%s", object->dlpi_name) < PATH_MAX;
    }
    return 0;
}

void *moe_open_loaded_openmp(void)
{
    char path[PATH_MAX];
    return dl_iterate_phdr(find_openmp, path) ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

/* Without one of these no runtime binds a thread, and asking LLVM's for its places would start it up. */
static bool asks_for_binding(void)
{
    return getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") || getenv("KMP_AFFINITY");
}

/* The places lie within the mask that the process started with, so `taskset` is still obeyed. */
static void widen_to_places(void *openmp, moe_cpus *cpus)
{
    int (*const num_places)(void) = (int (*)(void))dlsym(openmp, "omp_get_num_places");
    int (*const place_size)(int) = (int (*)(int))dlsym(openmp, "omp_get_place_num_procs");
    void (*const place_cpus)(int, int *) = (void (*)(int, int *))dlsym(openmp, "omp_get_place_proc_ids");
    const size_t bytes = sizeof cpus->sets;
    moe_cpus all = {.widened = true};
    bool is_bound = false;
    for (int place = num_places && place_size && place_cpus ? num_places() : 0; place-- > 0;) {
        int ids[MOST_PLACE_CPUS];
        const int size = place_size(place);
        if (size > MOST_PLACE_CPUS)
            return;
        place_cpus(place, ids);
        moe_cpus one = {0};
        for (int i = 0; i < size; i++)
            CPU_SET_S(ids[i], bytes, one.sets);
        is_bound |= CPU_EQUAL_S(bytes, one.sets, cpus->sets);
        CPU_OR_S(bytes, all.sets, all.sets, one.sets);
    }
    if (is_bound)
        *cpus = all;
}

void moe_allowed_cpus(moe_cpus *cpus)
{
    *cpus = (moe_cpus){.count = 1};
    if (sched_getaffinity(0, sizeof cpus->sets, cpus->sets) != 0)
        return;
    void *openmp = asks_for_binding() ? moe_open_loaded_openmp() : NULL;
    if (openmp) {
        widen_to_places(openmp, cpus);
        dlclose(openmp);
    }
    cpus->count = (uint32_t)CPU_COUNT_S(sizeof cpus->sets, cpus->sets);
}

bool moe_start_thread(pthread_t *thread, const moe_cpus *cpus, void *(*start)(void *), void *context)
{
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0)
        return false;
    size_t stack_bytes = 0;
    if (pthread_attr_getstacksize(&attributes, &stack_bytes) == 0 && stack_bytes < LEAST_STACK_BYTES)
        pthread_attr_setstacksize(&attributes, LEAST_STACK_BYTES);
    if (cpus->widened)
        pthread_attr_setaffinity_np(&attributes, sizeof cpus->sets, cpus->sets);
    const bool started = pthread_create(thread, &attributes, start, context) == 0;
    pthread_attr_destroy(&attributes);
    return started;
}
