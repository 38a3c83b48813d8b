/* Running bin/moe from a test, and reading its answers. Results last until the next run. */
#ifndef MOE_TESTS_CLI_COMMAND_H
#define MOE_TESTS_CLI_COMMAND_H

#include "support/files.h"
#include "support/process.h"
#include "support/test.h"

#include <json.h>
#include <stdbool.h>
#include <stdlib.h>

#define FIXTURE(name) MOE_SOURCE_DIR "/tests/fixtures/checkpoints/" name
#define PLUGIN_FOLDER(name) MOE_BINARY_DIR "/tests/core/cli/" name

/* Each test runs in a scratch folder, where "model" is a link to a small int4 checkpoint and "in" is its input. */
int command_enter(void **state);
int command_leave(void **state);
#define command_test(function) cmocka_unit_test_setup_teardown(function, command_enter, command_leave)

/* Points "model" and "in" at another fixture. */
void use_fixture(const char *name);

/* Replaces the link "model" with a copy that may be damaged. */
void copy_model(void);

/* Puts the backend "faulty" first on the CPU. */
void use_fault(const char *fault);

/* Runs moe with the words of the line, and asserts its exit status. */
const process *moe(int status, const char *line, ...) __attribute__((format(printf, 2, 3)));
const process *moe_with(int process_flags, int status, const char *line);

/* The same with --json, asserting that all of the output is one object. */
json_object *moe_json(int status, const char *line, ...) __attribute__((format(printf, 2, 3)));

/* These assert that the member is there and has the type. */
json_object *member(json_object *object, const char *key, json_type type);
const char *text_of(json_object *object, const char *key);
double number_of(json_object *object, const char *key);
bool flag_of(json_object *object, const char *key);
size_t length_of(json_object *object, const char *key);
json_object *item_of(json_object *object, const char *key, size_t index);

/* The first item of the list `key` that has this text under `name_key`; NULL if there is none. */
json_object *find_item(json_object *object, const char *key, const char *name_key, const char *name);

#endif
