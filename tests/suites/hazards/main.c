/* Usage: test_hazards BACKEND [--small] [GLOB] */
#include "hazards.h"

#include <fnmatch.h>
#include <stdio.h>

enum {
    MOST_TESTS = 256
};

typedef struct instance {
    char name[128];
    void (*test)(void);
} instance;

moe_expert_format format;
static size_t passed;

static void run_instance(void **state)
{
    const instance *self = *state;
    format = format_named(strchr(self->name, '/') + 1);
    self->test();
    passed++;
}

static int run_hazards(int argc, char **argv)
{
    const hazard *const lists[] = {shape_hazards, value_hazards, batch_hazards, choice_hazards, scale_hazards};
    static instance instances[MOST_TESTS];
    static struct CMUnitTest tests[MOST_TESTS];
    size_t count = 0;
    for (size_t i = 0; i < MOE_COUNT_OF(lists); i++) {
        for (const hazard *each = lists[i]; each->test; each++) {
            for (const char *rest = each->formats; *rest; rest += strspn(rest, " ")) {
                const int length = (int)strcspn(rest, " ");
                assert_true(count < MOST_TESTS);
                instance *added = &instances[count];
                added->test = each->test;
                snprintf(added->name, sizeof added->name, "%s/%.*s", each->name, length, rest);
                rest += length;
                if (!(each->large && subject.small) && (argc == 0 || fnmatch(argv[0], added->name, 0) == 0))
                    tests[count++] = (struct CMUnitTest){added->name, run_instance, NULL, free_specimens, added};
            }
        }
    }
    return _cmocka_run_group_tests(subject.backend->name, tests, count, NULL, NULL) + (passed == 0);
}

int main(int argc, char **argv)
{
    return subject_main(argc, argv, "[GLOB]", run_hazards);
}
