/* Writes records as JSON lines to a rotating file, a pipe or standard output, and never waits. */
#pragma once

#include "agent/flow/collector.h"

struct exporter;

/* Logs what is wrong with flows.export.filters. */
int exporter_check(struct agent *agent);

/* Reads the flows.export keys. Leaves *out NULL if there is no path. Logs its failures. */
int exporter_open(struct exporter **out, const struct collector *collector);

/* Writes what it can of the remainder first. */
void exporter_close(struct exporter *exporter);
DEFINE_AUTO(struct exporter *, exporter_close)

/* Tells it that there may be new records. */
void exporter_wake(struct exporter *exporter);

/* Counts of lines and of records. Both are 0 for a NULL exporter. */
uint64_t exporter_written(const struct exporter *exporter);
uint64_t exporter_lost(const struct exporter *exporter);

/* Why nothing can be written now, or NULL. */
const char *exporter_problem(const struct exporter *exporter);
