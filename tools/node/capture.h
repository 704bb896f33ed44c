/* weft capture on a node. Its options are in tools/cli/commands/capture.c. */
#pragma once

#include "tools/cli/core/cli.h"

int capture_run(struct cli *cli);
