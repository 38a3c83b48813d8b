/* Loads libggml-moe.so into ggml as llama.cpp does, and keeps what it logs. */
#ifndef MOE_TESTS_GGML_LOADING_H
#define MOE_TESTS_GGML_LOADING_H

#include <ggml-backend.h>
#include <stddef.h>

void backend_load(void);
void backend_unload(void); /* if it is loaded */

/* A ggml_log_callback. It keeps our lines, and prints errors. */
void log_keep(enum ggml_log_level level, const char *text, void *context);
const char *log_text(void);
void log_clear(void);
size_t log_count(const char *part);

/* That a backend has been freed since the log was cleared, and had done this much. */
#define assert_work(subgraphs, products_left) assert_contains(log_text(), work_line(subgraphs, products_left))
const char *work_line(int subgraphs, int products_left);

/* The L2 norm of the difference over that of `expected`. */
double relative_error(const float *actual, const float *expected, size_t count);

#endif
