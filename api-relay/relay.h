/* One replica: a feed for each kind, the port for agents, and the entry by which they find it. */
#pragma once

#include <event2/event.h>

#include "lib/config/config.h"

struct relay;

extern const struct config_key relay_keys[];

/* Logs a failure. The config must outlive the relay. */
int relay_open(struct relay **out, struct event_base *base, const struct config *config);

/* Sends the agents away, removes the entry, and then ends the loop. */
void relay_stop(struct relay *relay);

void relay_close(struct relay *relay);
DEFINE_AUTO(struct relay *, relay_close)
