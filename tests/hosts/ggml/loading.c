#include "loading.h"

#include "support/test.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static char kept[1 << 16];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void backend_load(void)
{
    assert_null(ggml_backend_reg_by_name("MOE"));
    const char *elsewhere = getenv("MOE_TEST_GGML_BACKEND");
    assert_int_equal(setenv("GGML_BACKEND_PATH", elsewhere ? elsewhere : MOE_GGML_BACKEND, 1), 0);
    ggml_backend_load_all_from_path("/nonexistent");
    assert_non_null(ggml_backend_reg_by_name("MOE"));
}

void backend_unload(void)
{
    if (ggml_backend_reg_by_name("MOE"))
        ggml_backend_unload(ggml_backend_reg_by_name("MOE"));
}

void log_keep(enum ggml_log_level level, const char *text, void *context)
{
    (void)context;
    pthread_mutex_lock(&lock);
    const size_t used = strlen(kept);
    if (strstr(text, "moe-runtime: ") && level != GGML_LOG_LEVEL_DEBUG)
        (void)snprintf(kept + used, sizeof kept - used, "%s", text);
    if (level == GGML_LOG_LEVEL_ERROR)
        (void)fputs(text, stderr);
    pthread_mutex_unlock(&lock);
}

const char *log_text(void)
{
    return kept;
}

void log_clear(void)
{
    kept[0] = '\0';
}

size_t log_count(const char *part)
{
    size_t count = 0;
    for (const char *at = kept; (at = strstr(at, part)); at++)
        count++;
    return count;
}

const char *work_line(int subgraphs, int products_left)
{
    static char line[96];
    (void)snprintf(line, sizeof line, "computed %d expert subgraphs, and left %d products", subgraphs, products_left);
    return line;
}

double relative_error(const float *actual, const float *expected, size_t count)
{
    double difference = 0, whole = 0;
    for (size_t i = 0; i < count; i++) {
        difference += pow((double)actual[i] - expected[i], 2);
        whole += pow(expected[i], 2);
    }
    return sqrt(difference / whole);
}
