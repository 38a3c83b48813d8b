/* One file that says how a device did. It is meant for hardware that we have never run, so whatever touches the device
 * does so in a worker, and the file is written again after each stage. */
#include "session.h"
#include "verify.h"
#include "verify/conformance.h"
#include "worker.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/utsname.h>

enum {
    MOST_FAILURES = 50 /* of one backend; each costs a new process, and more would tell us nothing new */
};

static const char default_output[] = "moe-report.json";
static const char *const default_formats[] = {"int4-g128", "mxfp4", "nvfp4", "fp8-block"};
static const uint32_t default_tokens[] = {1, 16, 256, 4096};
static const size_t default_count_on_cpu = 2;

typedef struct reporter {
    session *session;
    const char *path;
    moe_platform platform;
    uint32_t failures; /* in all stages */
    /* The suite, and the backend whose turn it is. */
    case_list cases;
    size_t next_case;
    const char *backend;
    json_object *suite;
    uint32_t counts[OUTCOME_FAILED + 1];
    /* The benchmark's options, and the entry of the format whose turn it is. */
    options timed;
    json_object *benchmark;
} reporter;

static json_object *member(json_object *object, const char *key)
{
    return json_object_object_get(object, key);
}

static const char *text_of(json_object *object, const char *key)
{
    return json_object_get_string(member(object, key));
}

static void copy_members(json_object *to, json_object *from)
{
    json_object_object_foreach(from, key, value) json_object_object_add(to, key, json_object_get(value));
}

static moe_status save(const reporter *self, moe_error *error)
{
    const int style = JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE;
    if (json_object_to_file_ext(self->path, self->session->json, style) == 0)
        return MOE_OK;
    return report(error, MOE_ERROR_IO, "cannot write %s: %s", self->path, strerror(errno));
}

/* ---- The machine ---- */

static void put_system(json_object *object)
{
    struct utsname system = {0};
    uname(&system);
    put_text(object, "version", moe_version());
    put_text(object, "kernel", system.release);
    put_text(object, "machine", system.machine);
}

static void put_device(json_object *object, const moe_device_info *info)
{
    json_object *device = json_object_new_object();
    json_object_object_add(object, "device", device);
    put_text(device, "name", info->name);
    put_text(device, "platform", moe_platform_name(info->platform));
    put_text(device, "arch", info->arch);
    put_count(device, "compute_units", info->compute_units);
    put_count(device, "memory_bytes", info->memory_bytes);
    put_count(device, "cache_bytes", info->cache_bytes);
    put_count(device, "shared_memory_bytes", info->shared_memory_bytes);
}

/* The device is the first GPU that a backend can use, or else the CPU. */
static void survey(void *context, FILE *channel)
{
    session *current = ((reporter *)context)->session;
    json_object *found = json_object_new_object();
    json_object *list = put_list(found, "backends");
    const moe_device_info *best = NULL;
    const moe_backend_info *backend = NULL;
    for (uint32_t i = 0; (backend = moe_runtime_backend(current->runtime, i)); i++) {
        if (!session_includes(current, backend))
            continue;
        const char *obstacle = session_obstacle(current, backend);
        json_object *entry = append_object(list);
        put_text(entry, "name", backend->name);
        put_text(entry, "platform", backend->platform < 0 ? NULL : moe_platform_name((moe_platform)backend->platform));
        put_text(entry, "reason", backend->path ? obstacle : "not installed"); /* without the folders searched */
        if (obstacle)
            continue;
        const moe_device_info *info = moe_device_get_info(session_device(current, (moe_platform)backend->platform));
        if (!best || best->platform == MOE_PLATFORM_CPU ||
            (info->platform != MOE_PLATFORM_CPU && info->platform < best->platform))
            best = info;
    }
    if (best)
        put_device(found, best);
    worker_send(channel, found);
}

static void take_survey(void *context, json_object *found)
{
    copy_members(((reporter *)context)->session->json, found);
}

static moe_status find_device(reporter *self, moe_error *error)
{
    if (worker_run(survey, take_survey, self, error) != MOE_OK)
        return report(error, MOE_ERROR_DEVICE, "while opening the devices, %s", error->message);
    json_object *device = member(self->session->json, "device");
    if (!device) {
        json_object *first = json_object_array_get_idx(member(self->session->json, "backends"), 0);
        return report(error, MOE_ERROR_UNSUPPORTED, "no backend can be used: %s",
                      first ? text_of(first, "reason") : "there is none");
    }
    while (strcmp(moe_platform_name(self->platform), text_of(device, "platform")) != 0)
        self->platform++;
    say("Device: %s (%s)", text_of(device, "name"), text_of(device, "arch"));
    return MOE_OK;
}

/* ---- The conformance suite ---- */

/* It ends at a failure, since a GPU's fault may make every later call of that process fail. */
static void run_cases(void *context, FILE *channel)
{
    const reporter *self = context;
    moe_device *device = session_device(self->session, self->platform);
    moe_device *cpu = session_device(self->session, MOE_PLATFORM_CPU);
    case_result result = {0};
    for (size_t i = self->next_case; i < self->cases.count && result.outcome != OUTCOME_FAILED; i++) {
        progress(self->backend, i, self->cases.count);
        if (device)
            conformance_run(&self->cases.cases[i], self->backend, device, cpu, &result);
        else
            result = (case_result){OUTCOME_FAILED, NAN, NAN, self->session->platforms[self->platform].absence, ""};
        json_object *entry = json_object_new_object();
        put_case(entry, self->backend, self->cases.cases[i].name, &result);
        worker_send(channel, entry);
    }
}

static void take_case(void *context, json_object *entry)
{
    reporter *self = context;
    json_object *passed = member(entry, "passed");
    const char *reason = text_of(entry, "reason");
    self->next_case++;
    self->counts[!passed ? OUTCOME_SKIPPED : json_object_get_boolean(passed) ? OUTCOME_PASSED : OUTCOME_FAILED]++;
    if (!passed) {
        json_object *skips = member(self->suite, "skips");
        put_count(skips, reason, json_object_get_uint64(member(skips, reason)) + 1);
        return;
    }
    json_object_array_add(member(self->suite, "results"), json_object_get(entry));
    if (reason)
        say("  %s FAILED: %s", text_of(entry, "case"), reason);
}

static void verify_backend(reporter *self, const char *backend)
{
    self->backend = backend;
    self->next_case = 0;
    memset(self->counts, 0, sizeof self->counts);
    self->suite = append_object(member(self->session->json, "suites"));
    put_text(self->suite, "backend", backend);
    put_list(self->suite, "results");
    json_object_object_add(self->suite, "skips", json_object_new_object());
    say("The suite, on %s:", backend);
    while (self->next_case < self->cases.count && self->counts[OUTCOME_FAILED] < MOST_FAILURES) {
        const size_t first = self->next_case;
        case_result lost = {.outcome = OUTCOME_FAILED, .error = NAN, .tolerance = NAN};
        report(&lost.reason, MOE_OK, "the process ended without a result");
        const bool returned = worker_run(run_cases, take_case, self, &lost.reason) == MOE_OK;
        if ((returned && self->next_case > first) || self->next_case == self->cases.count)
            continue;
        json_object *entry = json_object_new_object();
        put_case(entry, backend, self->cases.cases[self->next_case].name, &lost);
        take_case(self, entry);
        json_object_put(entry);
    }
    const size_t left = self->cases.count - self->next_case;
    put_count(self->suite, "passed", self->counts[OUTCOME_PASSED]);
    put_count(self->suite, "failed", self->counts[OUTCOME_FAILED]);
    put_count(self->suite, "skipped", self->counts[OUTCOME_SKIPPED]);
    put_count(self->suite, "not_run", left);
    say("  %u passed, %u failed, %u skipped", self->counts[OUTCOME_PASSED], self->counts[OUTCOME_FAILED],
        self->counts[OUTCOME_SKIPPED]);
    if (left)
        say("  %zu not run, after so many failures", left);
    self->failures += self->counts[OUTCOME_FAILED];
}

/* `reference` is the measure of the others, so it takes a turn only if there is no other. */
static moe_status verify_backends(reporter *self, moe_error *error)
{
    json_object *backends = member(self->session->json, "backends");
    put_list(self->session->json, "suites");
    for (size_t i = 0; i < json_object_array_length(backends); i++) {
        json_object *entry = json_object_array_get_idx(backends, i);
        if (text_of(entry, "reason") || strcmp(text_of(entry, "name"), "reference") == 0 ||
            strcmp(text_of(entry, "platform"), moe_platform_name(self->platform)) != 0)
            continue;
        verify_backend(self, text_of(entry, "name"));
        MOE_TRY(save(self, error));
    }
    if (!self->suite)
        verify_backend(self, "reference");
    return save(self, error);
}

/* ---- The benchmark ---- */

static void time_format(void *context, FILE *channel)
{
    reporter *self = context;
    session *current = self->session;
    moe_error error = {""};
    current->options = &self->timed;
    current->json = json_object_new_object();
    const moe_status status = bench_command.run(current, &error);
    put_text(current->json, "reason", status == MOE_OK ? NULL : error.message);
    put_flag(current->json, "failed", status != MOE_OK && status != MOE_ERROR_UNSUPPORTED);
    worker_send(channel, current->json);
}

static void take_times(void *context, json_object *times)
{
    copy_members(((reporter *)context)->benchmark, times);
}

/* A format at a time, so that one that is refused or crashes leaves the others. */
static moe_status time_formats(reporter *self, moe_error *error)
{
    const options *parsed = self->session->options;
    options *timed = &self->timed;
    *timed = *parsed;
    timed->given |= WITH(PLATFORM);
    timed->platform = self->platform;
    timed->num_formats = 1;
    if (!parsed->num_tokens) {
        memcpy(timed->tokens, default_tokens, sizeof default_tokens);
        timed->num_tokens = self->platform == MOE_PLATFORM_CPU ? default_count_on_cpu : MOE_COUNT_OF(default_tokens);
    }
    json_object *list = put_list(self->session->json, "benchmarks");
    for (size_t i = 0; i < (parsed->num_formats ? parsed->num_formats : MOE_COUNT_OF(default_formats)); i++) {
        named_format *format = &timed->formats[0];
        format->name = parsed->num_formats ? parsed->formats[i].name : default_formats[i];
        MOE_TRY(moe_format_from_name(format->name, &format->format, error));
        self->benchmark = append_object(list);
        put_text(self->benchmark, "format", format->name);
        say_blank();
        moe_error cause;
        if (worker_run(time_format, take_times, self, &cause) != MOE_OK) {
            put_text(self->benchmark, "reason", cause.message);
            put_flag(self->benchmark, "failed", true);
        }
        if (text_of(self->benchmark, "reason"))
            say("%s: %s", format->name, text_of(self->benchmark, "reason"));
        self->failures += json_object_get_boolean(member(self->benchmark, "failed"));
        MOE_TRY(save(self, error));
    }
    return MOE_OK;
}

/* ---- The whole ---- */

static moe_status fill_in(reporter *self, moe_error *error)
{
    json_object *json = self->session->json;
    put_system(json);
    put_flag(json, "complete", false);
    MOE_TRY(save(self, error)); /* a bad path shows before the wait, and not after it */
    moe_status status = find_device(self, error);
    if (status == MOE_OK)
        status = verify_backends(self, error);
    if (status == MOE_OK)
        status = time_formats(self, error);
    put_flag(json, "complete", status == MOE_OK);
    put_text(json, "reason", status == MOE_OK ? NULL : error->message);
    MOE_TRY(save(self, error));
    say_blank();
    say("Wrote %s", self->path);
    if (status == MOE_OK && self->failures)
        return report(error, MOE_ERROR_DEVICE, "%u failure%s, which %s describes", self->failures,
                      plural(self->failures), self->path);
    return status;
}

static moe_status write_report(session *current, moe_error *error)
{
    const options *parsed = current->options;
    reporter *self = allocate(1, sizeof *self);
    self->session = current;
    self->path = parsed->output ? parsed->output : default_output;
    self->cases = conformance_cases(parsed->cases, parsed->num_cases, given(current, WITH(SMALL)));
    const moe_status status =
        self->cases.count > 0
            ? fill_in(self, error)
            : report(error, MOE_ERROR_ARGUMENT, "no case matches --case; 'moe verify --list' names them all");
    free(self->cases.cases);
    free(self);
    return status;
}

const command report_command = {
    .name = "report",
    .summary = "write one file with the device, the suite's results and a short benchmark",
    .description =
        "Runs the conformance suite on each backend of the first GPU, or else of the CPU, and times a few\n"
        "layers. It writes the results as JSON to moe-report.json, and sends nothing anywhere. A crash or a\n"
        "hang is recorded, and the rest still runs. The status is 1 if anything failed.\n\n"
        "Formats: by default int4-g128,mxfp4,nvfp4,fp8-block\n"
        "Tokens:  by default 1,16, and on a GPU also 256,4096",
    .accepted = WITH(OUTPUT) | WITH(SHAPE) | WITH(FORMAT) | WITH(TOKENS) | WITH(CASE) | WITH(SMALL) | WITH(BACKEND) |
                WITH(PLATFORM) | WITH(DEVICE) | WITH(THREADS),
    .runtime_flags = MOE_RUNTIME_NO_SELF_CHECK, /* it would hide a wrong backend behind a refusal */
    .run = write_report,
};
