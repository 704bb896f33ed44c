/* Help text, made from the commands' own declarations. */
#pragma once

#include "tools/cli/core/cli.h"

void help_print_commands(const struct cli *cli, FILE *out);
void help_print_command(const struct cli *cli);

/* What -o accepts, the default first. */
const char *const *command_outputs(const struct command *command);

/* The same as a phrase: "text or json". Returns out. */
char *help_list_outputs(char *out, size_t size, const struct command *command);
