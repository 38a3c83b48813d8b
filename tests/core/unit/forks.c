/* A fork while another thread is inside a plugin's code, and so holds one of our locks. */
#include "model.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    PATIENCE_SECONDS = 30 /* after which a process has hung */
};

static enum place {
    CONSTRUCTOR,
    ENTRY,
    SELF_CHECK
} stop;
static atomic_bool is_stopped, has_forked;
static const moe_layer_config *config;

/* The first thread to come stays until the fork is over, as one would that needs a lock of another fork handler. */
static void reach(enum place place)
{
    if (place == stop && !atomic_exchange(&is_stopped, true))
        while (!has_forked)
            usleep(1000);
}

MOE_API void puppet_constructor(void);
MOE_API void puppet_entry(void);

void puppet_constructor(void)
{
    reach(CONSTRUCTOR);
}

void puppet_entry(void)
{
    reach(ENTRY);
}

static moe_status run_slowly(const void *op, const moe_op_args *args, moe_error *cause)
{
    reach(SELF_CHECK);
    return reference->run(op, args, cause);
}

/* NULL if it fails. */
static void *open_or_plan(void *success)
{
    moe_status status;
    if (stop == SELF_CHECK) {
        moe_plan *plan = NULL;
        status = moe_plan_create(device, config, "first", &plan, NULL);
        success = status == MOE_OK && !moe_plan_get_info(plan)->refusal ? success : NULL;
        moe_plan_free(plan);
    } else {
        moe_runtime *opened = NULL;
        status = moe_runtime_open(&MOE_INIT(moe_runtime_options, .plugin_path = UNIT_DIR "/slow"), &opened, NULL);
        moe_runtime_close(opened);
    }
    return status == MOE_OK ? success : NULL;
}

static void fork_during(enum place place)
{
    stop = place;
    is_stopped = has_forked = false;
    alarm(2 * PATIENCE_SECONDS);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, open_or_plan, &stop), 0);
    while (!is_stopped)
        usleep(1000);
    const pid_t child = fork();
    if (child == 0) {
        alarm(PATIENCE_SECONDS);
        _exit(!open_or_plan(&stop));
    }
    has_forked = true;
    void *success = NULL;
    int status = -1;
    assert_int_equal(pthread_join(thread, &success), 0);
    assert_int_equal(waitpid(child, &status, 0), child);
    alarm(0);
    assert_non_null(success);
    assert_int_equal(status, 0);
}

TEST(while_a_plugin_is_loaded)
{
    fork_during(CONSTRUCTOR);
}

TEST(during_an_entry_point)
{
    fork_during(ENTRY);
}

TEST(during_a_self_check)
{
    puppets[0].run = run_slowly;
    open_puppets(0);
    config = &new_model(named("f32"), 32, 32)->config;
    fork_during(SELF_CHECK);
}

int main(void)
{
    const struct CMUnitTest tests[] = {UNIT_TEST(while_a_plugin_is_loaded), UNIT_TEST(during_an_entry_point),
                                       UNIT_TEST(during_a_self_check)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
