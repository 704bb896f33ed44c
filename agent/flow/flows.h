/* What the flow module offers to the modules after it. */
#pragma once

#include "agent/flow/collector.h"

struct collector *flows_collector(const struct agent *agent);

/* Has the collector read in the next turn of the loop. */
void flows_wake(const struct agent *agent);
