/* Inputs near 1e-20 give subnormal products, over each of which some CPUs take a hundred cycles.
 *
 * A time would show that only on those CPUs, and only on a quiet machine. So a timer interrupts the runs, and reads the
 * flags in which the CPU records that it has met such a number. */
#include "layer.h"
#include "support/test.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/time.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

enum {
    SAMPLES = 200,
    INTERVAL_US = 200
};

static atomic_uint flushed, slow;

static void sample(int number, siginfo_t *info, void *context)
{
    (void)number, (void)info;
    const uint32_t state = ((const ucontext_t *)context)->uc_mcontext.fpregs->mxcsr;
    const bool has_underflowed = state & _MM_EXCEPT_UNDERFLOW, flushes = state & _MM_FLUSH_ZERO_ON;
    flushed += has_underflowed && flushes;
    slow += (has_underflowed && !flushes) || state & _MM_EXCEPT_DENORM;
}

static void watch_runs(const test_layer *layer)
{
    flushed = slow = 0;
    _MM_SET_EXCEPTION_STATE(0);
    assert_int_equal(setitimer(ITIMER_REAL, &(struct itimerval){{0, INTERVAL_US}, {0, INTERVAL_US}}, NULL), 0);
    for (int run = 0; run < 100 * SAMPLES && flushed + slow < SAMPLES; run++)
        test_layer_run(layer);
    assert_int_equal(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL), 0);
}

static void tiny_inputs_meet_no_subnormal_number(void **state)
{
    (void)state;
    static const char *const formats[] = {"int4-g32", "mxfp4", "fp8-block", "bf16", "f32"};
    const moe_layer_config config = {.hidden_size = 512, .intermediate_size = 256, .num_experts = 2, .top_k = 2};
    const struct sigaction action = {.sa_sigaction = sample, .sa_flags = SA_SIGINFO | SA_RESTART};
    assert_int_equal(sigaction(SIGALRM, &action, NULL), 0);
    cpu_session session;
    moe_error error;
    assert_int_equal(cpu_session_open(&session, 1, &error), MOE_OK);
    for (size_t i = 0; i < MOE_COUNT_OF(formats); i++) {
        test_layer layer;
        test_layer_open(&layer, formats[i], config, 8, 1);
        for (size_t k = 0; k < layer.values; k++)
            layer.input[k] *= 1e-20F;
        test_layer_prepare(&layer, session.device, "cpu");
        watch_runs(&layer);
        test_layer_close(&layer);
        if (slow || !flushed)
            fail_msg("%s: %u samples found subnormal numbers, and %u found them flushed", formats[i], slow, flushed);
    }
    cpu_session_close(&session);
}
#else
static void tiny_inputs_meet_no_subnormal_number(void **state)
{
    (void)state;
    print_message("the flags that it reads are x86-64's\n");
    skip();
}
#endif

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(tiny_inputs_meet_no_subnormal_number)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
