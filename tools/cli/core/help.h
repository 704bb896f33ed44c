/* Help text, made from the commands' own declarations. */
#pragma once

#include "tools/cli/core/cli.h"

/* The options that every command takes. */
extern const struct cli_option cli_common_options[];

/* "weft" or "kubectl weft" */
const char *help_program(const struct cli *cli);

void help_print_commands(const struct cli *cli, FILE *out);
void help_print_command(const struct cli *cli);

/* What -o accepts, the default first. */
const char *const *command_outputs(const struct command *command);

/* The same as one phrase. Returns out. */
char *help_list_outputs(char *out, size_t size, const struct command *command);
