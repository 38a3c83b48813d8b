/* A file that changes under an open checkpoint gives the old weights or an error: never a mix, and never SIGBUS. */
#include "model.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static void weights_write(const char *path, int fill)
{
    router_add();
    experts_add("weight", "BF16", "32,64", "64,32", fill);
    tensors_write(path);
}

static moe_checkpoint *open_fresh_model(void)
{
    model_close();
    config_write(TINY, NULL);
    weights_write("model.safetensors", 1);
    return model_open(".");
}

static int close_and_leave(void **state)
{
    model_close();
    return scratch_leave(state);
}

static void cut_short(void)
{
    assert_int_equal(truncate("model.safetensors", 0), 0);
}

static void rewrite(void)
{
    weights_write("model.safetensors", 2);
}

static void rewrite_with_the_old_date(void)
{
    struct stat facts;
    assert_int_equal(stat("model.safetensors", &facts), 0);
    rewrite();
    assert_int_equal(utimensat(AT_FDCWD, "model.safetensors", (struct timespec[]){facts.st_atim, facts.st_mtim}, 0), 0);
}

static void (*const changes[])(void) = {cut_short, rewrite, rewrite_with_the_old_date};

static void assert_changed(moe_status status, const moe_error *error)
{
    assert_int_equal(status, MOE_ERROR_IO);
    assert_contains(error->message, "model.safetensors: the file has changed");
}

static void a_change_before_or_after_a_load(void **state)
{
    (void)state;
    for (size_t i = 0; i < 2 * MOE_COUNT_OF(changes); i++) {
        moe_error error;
        loaded_layer first;
        loaded_layer second;
        moe_checkpoint *checkpoint = open_fresh_model();
        if (i % 2)
            assert_int_equal(try_load(checkpoint, &first, &error), MOE_OK);
        changes[i / 2]();
        assert_changed(try_load(checkpoint, &second, &error), &error);
        moe_matrix matrix = {.struct_size = sizeof matrix};
        if (i % 2)
            assert_changed(first.weights.get(first.weights.context, MOE_ROLE_UP, 1, &matrix, &error), &error);
    }
}

typedef struct meddler {
    moe_weights weights;
    void (*change)(void);
} meddler;

/* Changes the file once the last view has been handed out, so that it is read afterwards. */
static moe_status get_and_meddle(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    const meddler *self = context;
    const moe_status status = self->weights.get(self->weights.context, role, expert, matrix, error);
    if (role == MOE_ROLE_DOWN && expert == 1)
        self->change();
    return status;
}

static void a_change_while_a_layer_is_prepared(void **state)
{
    (void)state;
    moe_error error;
    moe_runtime *runtime = NULL;
    moe_device *device = NULL;
    assert_int_equal(moe_runtime_open(NULL, &runtime, &error), MOE_OK);
    assert_int_equal(moe_device_open(runtime, MOE_PLATFORM_CPU, 0, &device, &error), MOE_OK);
    for (size_t i = 0; i < MOE_COUNT_OF(changes); i++) {
        loaded_layer loaded;
        assert_int_equal(try_load(open_fresh_model(), &loaded, &error), MOE_OK);
        loaded.config.router = NULL;
        meddler self = {loaded.weights, changes[i]};
        const moe_weights weights = MOE_INIT(moe_weights, .context = &self, .get = get_and_meddle);
        moe_plan *plan = NULL;
        moe_layer *layer = NULL;
        assert_int_equal(moe_plan_create(device, &loaded.config, NULL, &plan, &error), MOE_OK);
        assert_changed(moe_layer_prepare(plan, &weights, NULL, &layer, &error), &error);
        assert_null(layer);
        moe_plan_free(plan);
    }
    moe_device_close(device);
    moe_runtime_close(runtime);
}

static void a_mapped_file_outlives_its_name(void **state)
{
    (void)state;
    loaded_layer layer;
    moe_checkpoint *checkpoint = open_fresh_model();
    assert_int_equal(try_load(checkpoint, &layer, NULL), MOE_OK);
    assert_int_equal(chmod("model.safetensors", 0400), 0);
    assert_int_equal(try_load(checkpoint, &layer, NULL), MOE_OK);
    weights_write("new", 2);
    assert_int_equal(rename("new", "model.safetensors"), 0);
    assert_int_equal(try_load(checkpoint, &layer, NULL), MOE_OK);
    assert_int_equal(*(const uint8_t *)matrix_of(&layer, MOE_ROLE_UP, 1).codes.data, 1);
}

static void a_shard_that_was_replaced_before_it_was_needed(void **state)
{
    (void)state;
    config_write(TINY, NULL);
    weights_write("model.safetensors.1", 1);
    json_write("model.safetensors.index.json", "{'weight_map':{'" BLOCK "gate.weight':'model.safetensors.1'}}");
    moe_checkpoint *checkpoint = model_open(".");
    weights_write("new", 2);
    assert_int_equal(rename("new", "model.safetensors.1"), 0);
    moe_error error;
    loaded_layer layer;
    assert_int_equal(try_load(checkpoint, &layer, &error), MOE_ERROR_IO);
    assert_contains(error.message, "model.safetensors.1: the file has changed");
}

static void a_tensor_keeps_its_values(void **state)
{
    (void)state;
    moe_error error;
    moe_tensor_file *file = NULL;
    moe_tensor tensor = {.struct_size = sizeof tensor};
    weights_write("model.safetensors", 1);
    assert_int_equal(moe_tensor_file_open("model.safetensors", &file, &error), MOE_OK);
    assert_int_equal(moe_tensor_file_get(file, BLOCK "experts.1.up_proj.weight", &tensor, &error), MOE_OK);
    cut_short();
    assert_int_equal(*(const uint8_t *)tensor.data, 1);
    assert_changed(moe_tensor_file_get(file, BLOCK "experts.1.down_proj.weight", &tensor, &error), &error);
    moe_tensor_file_close(file);
}

enum {
    HANDLED = 42
};

static void hosts_handler(int number)
{
    (void)number;
    _exit(HANDLED);
}

/* How a child ends that reads past the end of a mapping of its own, with a checkpoint open. */
static int end_of_a_faulty_host(void (*handler)(int))
{
    const pid_t child = fork();
    if (child == 0) {
        loaded_layer layer;
        signal(SIGBUS, handler);
        if (try_load(open_fresh_model(), &layer, NULL) != MOE_OK)
            _exit(1);
        const volatile char *own = mmap(NULL, 1, PROT_READ, MAP_PRIVATE, open("own", O_RDONLY | O_CREAT, 0600), 0);
        _exit(*own);
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    return status;
}

static void the_hosts_own_faults_stay_its_own(void **state)
{
    (void)state;
    const int handled = end_of_a_faulty_host(hosts_handler);
    assert_true(WIFEXITED(handled) && WEXITSTATUS(handled) == HANDLED);
    const int killed = end_of_a_faulty_host(SIG_DFL);
    assert_true(WIFSIGNALED(killed) && WTERMSIG(killed) == SIGBUS);

    loaded_layer layer;
    void (*const before)(int) = signal(SIGBUS, hosts_handler);
    assert_int_equal(try_load(open_fresh_model(), &layer, NULL), MOE_OK);
    model_close();
    assert_true(signal(SIGBUS, before) == hosts_handler);
}

static struct sigaction before_reporter;

/* Like Python's faulthandler, it takes every fault for fatal. */
static void reporter(int number)
{
    sigaction(number, &before_reporter, NULL);
    raise(number);
}

static void set_reporter(void)
{
    sigaction(SIGBUS, &(struct sigaction){.sa_handler = reporter, .sa_flags = SA_NODEFER}, &before_reporter);
}

static void set_default(void)
{
    signal(SIGBUS, SIG_DFL);
}

/* The child must be done within seconds. */
static int end_of(void (*host)(void (*)(void)), void (*argument)(void))
{
    const pid_t child = fork();
    if (child == 0) {
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        alarm(20);
        set_default();
        host(argument);
        _exit(0);
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    return status;
}

static void reads_a_view(void (*set_handler)(void))
{
    loaded_layer layer;
    assert_int_equal(try_load(open_fresh_model(), &layer, NULL), MOE_OK);
    set_handler();
    const volatile uint8_t *codes = matrix_of(&layer, MOE_ROLE_UP, 1).codes.data;
    cut_short();
    assert_int_equal(*codes, 0);
}

static void gets_a_tensor(void (*set_handler)(void))
{
    moe_error error;
    moe_tensor_file *file = NULL;
    moe_tensor tensor = {.struct_size = sizeof tensor};
    weights_write("model.safetensors", 1);
    assert_int_equal(moe_tensor_file_open("model.safetensors", &file, &error), MOE_OK);
    set_handler();
    cut_short();
    assert_changed(moe_tensor_file_get(file, BLOCK "experts.1.up_proj.weight", &tensor, &error), &error);
}

static void the_host_may_change_its_handler_while_a_file_is_open(void **state)
{
    (void)state;
    assert_int_equal(end_of(reads_a_view, set_reporter), 0);
    assert_int_equal(end_of(reads_a_view, set_default), 0);
    assert_int_equal(end_of(gets_a_tensor, set_reporter), 0);
    assert_int_equal(end_of(gets_a_tensor, set_default), 0);
}

static void returns(int number)
{
    (void)number;
}

/* It counts on the fault to happen again, and then to be fatal. */
static void set_one_shot_handler(void)
{
    sigaction(SIGBUS, &(struct sigaction){.sa_handler = returns, .sa_flags = SA_RESETHAND}, NULL);
}

static void read_past_an_end(void)
{
    loaded_layer layer;
    assert_int_equal(try_load(open_fresh_model(), &layer, NULL), MOE_OK);
    const volatile char *own = mmap(NULL, 1, PROT_READ, MAP_PRIVATE, open("own", O_RDONLY | O_CREAT, 0600), 0);
    _exit(*own);
}

static void faults_with_an_earlier_handler(void (*set_handler)(void))
{
    set_handler();
    read_past_an_end();
}

static void faults_with_a_later_handler(void (*set_handler)(void))
{
    loaded_layer layer;
    assert_int_equal(try_load(open_fresh_model(), &layer, NULL), MOE_OK);
    set_handler();
    read_past_an_end();
}

static void a_fatal_fault_never_goes_round_in_a_circle(void **state)
{
    (void)state;
    void (*const setters[])(void) = {set_one_shot_handler, set_reporter};
    for (size_t i = 0; i < 2 * MOE_COUNT_OF(setters); i++) {
        const int status = end_of(i % 2 ? faults_with_a_later_handler : faults_with_an_earlier_handler, setters[i / 2]);
        assert_true(WIFSIGNALED(status));
        assert_int_equal(WTERMSIG(status), SIGBUS);
    }
}

static moe_checkpoint *busy_checkpoint;

static void load_once(void)
{
    loaded_layer layer;
    if (try_load(busy_checkpoint, &layer, NULL) != MOE_OK)
        _exit(1);
}

static void *load_for_ever(void *context)
{
    for (;;)
        load_once();
    return context;
}

static void call(void (*function)(void))
{
    function();
}

static void forks_beside_a_loading_thread(void)
{
    pthread_t thread;
    busy_checkpoint = open_fresh_model();
    load_once();
    assert_int_equal(pthread_create(&thread, NULL, load_for_ever, NULL), 0);
    for (int i = 0; i < 20; i++)
        assert_int_equal(end_of(call, load_once), 0);
}

static void a_child_inherits_no_lock_from_a_load(void **state)
{
    (void)state;
    assert_int_equal(end_of(call, forks_beside_a_loading_thread), 0);
}

#define file_test(function) cmocka_unit_test_setup_teardown(function, scratch_enter, close_and_leave)

int main(void)
{
    const struct CMUnitTest tests[] = {
        file_test(a_change_before_or_after_a_load),
        file_test(a_change_while_a_layer_is_prepared),
        file_test(a_mapped_file_outlives_its_name),
        file_test(a_shard_that_was_replaced_before_it_was_needed),
        file_test(a_tensor_keeps_its_values),
        file_test(the_hosts_own_faults_stay_its_own),
        file_test(the_host_may_change_its_handler_while_a_file_is_open),
        file_test(a_fatal_fault_never_goes_round_in_a_circle),
        file_test(a_child_inherits_no_lock_from_a_load),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
