/* kubectl weft status: every agent's own status, corrected by what its pods show. */
#pragma once

#include "tools/cli/core/cli.h"

int cluster_status(struct cli *cli);
