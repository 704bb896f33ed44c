/* Prints observed links as NetworkPolicy YAML, with comments on all that it leaves out. */
#pragma once

#include "tools/cli/suggest/inventory.h"

/* Whether the peer is one of the workloads to write a policy for. */
bool policy_is_wanted(const struct cli *cli, const struct observed_peer *peer);

/* Prints a line of comment. No text can end it early. */
void print_comment(const char *format, ...) PRINTF(1, 2);

/* Returns the exit status, and logs its failures. */
int policies_print(const struct cli *cli, const struct inventory *inventory);
