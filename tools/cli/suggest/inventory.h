/* Reads what flows do not say: workloads' selectors, idle workloads, the API server's addresses. */
#pragma once

#include "lib/flow/aggregate/observations.h"
#include "tools/cli/core/cli.h"

#define UNREAD_REMEDY \
	"use kubectl weft with the right to list pods and workloads, or give --workloads or --guess-selectors"

struct inventory {
	struct observations *observations;
	struct workloads workloads;
	bool from_files;
	ARRAY(, const char *) listed; /* the namespaces that were read in full, sorted */
};

/* Whether the command line asks for this namespace's policies. */
bool policies_are_wanted(const struct cli *cli, const char *namespace);

/* Reads the files of --workloads. Logs its failure. */
int inventory_read_files(struct inventory *inventory, const struct cli *cli);

/* Fails, before a long watch and not after it, if no policy could come of it. Logs that. */
int inventory_check_access(const struct cli *cli);

/* Lists these namespaces, which are sorted and must last. What cannot be listed gets a warning. */
int inventory_read_namespaces(struct inventory *inventory, const struct cli *cli,
			      const char *const *namespaces, size_t count);

/* Whether that namespace of the cluster was read in full. */
bool inventory_has_listed(const struct inventory *inventory, const char *namespace);

/* Lists the namespaces that the observations touch. What cannot be listed gets a warning. */
int inventory_read_cluster(struct inventory *inventory, const struct cli *cli);

/* Whether enough was read to tell which other workloads a selector for this one would match. */
bool inventory_covers(const struct inventory *inventory, const struct workload *workload);

void inventory_destroy(struct inventory *inventory);
