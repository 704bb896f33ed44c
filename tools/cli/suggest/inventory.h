/* Reads what flows do not say: workloads' selectors, idle workloads, the API server's addresses. */
#pragma once

#include "lib/flow/aggregate/observations.h"
#include "tools/cli/core/cli.h"

struct inventory {
	struct observations *observations;
	struct workloads workloads;
	bool is_whole; /* all that was needed could be read */
};

/* Reads the files of --workloads. Logs its failure. */
int inventory_read_files(struct inventory *inventory, const struct cli *cli);

/* Lists the namespaces that the observations touch. What cannot be listed gets a warning. */
int inventory_read_cluster(struct inventory *inventory, const struct cli *cli);
