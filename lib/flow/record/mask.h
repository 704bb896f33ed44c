/* Hubble's --field-mask: paths into a flow's JSON, such as "time,source.pod_name". */
#pragma once

#include "tools/cli/core/cli.h"

/* Returns 0, or CLI_USAGE if a path has a word that no flow's field is called. */
int mask_check(const struct cli *cli, const char *fields);

/* A line whose flow has only those fields. NULL without memory. */
cJSON *mask_apply(const char *fields, const cJSON *line);
