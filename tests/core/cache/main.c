/* The expert cache on one backend, which is `emulated` or a real GPU's. */
#include "rig.h"

#include <dlfcn.h>

static int test_all(int argc, char **argv)
{
    void *plugin = dlopen(subject.backend->path, RTLD_NOW | RTLD_NOLOAD);
    emulator = plugin ? dlsym(plugin, "emulated_controls") : NULL;
    if (argc > 0)
        cmocka_set_test_filter(argv[0]);
    return test_results() + test_faults() + test_soak();
}

int main(int argc, char **argv)
{
    return subject_main(argc, argv, "[TEST]", test_all);
}
