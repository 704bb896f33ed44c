/* Answers a feed's lists, each with a state no older than the cache's when it was asked for. */
#pragma once

#include "api-relay/feed.h"

void listers_add(struct feed *feed, struct exchange *exchange);

/* Answers those that can be answered now, and starts a snapshot for the others. */
void listers_serve(struct feed *feed);

void listers_refuse(struct feed *feed, int code, const char *message);
