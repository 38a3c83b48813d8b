/* The moe command. */
#include "session.h"

#include <stdlib.h>

static const command *const commands[] = {&backends_command, &inspect_command, &probe_command, &run_command,
                                          &verify_command,   &bench_command,   &report_command};

static void print_overview(FILE *stream)
{
    fputs("Usage: moe COMMAND [MODEL] [OPTION]...\n\n"
          "Runs the quantized Mixture-of-Experts layers of a model. MODEL is a Hugging Face folder or a GGUF file.\n\n"
          "Commands:\n",
          stream);
    for (size_t i = 0; i < MOE_COUNT_OF(commands); i++)
        fprintf(stream, "  %-9s %s\n", commands[i]->name, commands[i]->summary);
    fputs("\n'moe COMMAND --help' lists a command's options, and 'moe --version' gives the version.\n", stream);
}

static int execute(const command *which, int argc, char **argv)
{
    static options parsed;
    moe_error error;
    if (parse_options(which, argc, argv, &parsed, &error) != MOE_OK) {
        complain("moe %s: %s", which->name, error.message);
        complain("See 'moe %s --help'.", which->name);
        return EXIT_USAGE;
    }
    if (parsed.given & WITH(HELP)) {
        print_help(which);
        return EXIT_SUCCESS;
    }

    output_start(parsed.given & WITH(JSON));
    session self;
    moe_status status = session_open(&self, which, &parsed, &error);
    if (status == MOE_OK)
        status = which->run(&self, &error);
    progress_erase();
    if (parsed.given & WITH(JSON) && json_object_object_length(self.json) > 0)
        puts(json_object_to_json_string_ext(self.json, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED |
                                                           JSON_C_TO_STRING_NOSLASHESCAPE));
    if (status != MOE_OK)
        complain("moe %s: %s", which->name, error.message);
    session_close(&self);
    return status == MOE_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int dispatch(int argc, char **argv)
{
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    const char *word = argv[1];
    for (size_t i = 0; i < MOE_COUNT_OF(commands); i++) {
        if (strcmp(word, commands[i]->name) == 0)
            return execute(commands[i], argc - 1, argv + 1);
    }
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0) {
        print_overview(stdout);
    } else if (strcmp(word, "--version") == 0) {
        printf("moe %s\n", moe_version());
    } else {
        complain("moe: unknown command \"%s\"", word);
        complain("See 'moe --help'.");
        return EXIT_USAGE;
    }
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    output_start(false);
    int status = dispatch(argc, argv);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        complain("moe: could not write to standard output");
        return EXIT_FAILURE;
    }
    return status;
}
