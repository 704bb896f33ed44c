/* Sends a feed's changes to the agents that watch it. */
#pragma once

#include "api-relay/feed.h"

/* Answers a watch, or a request that lasts while the kind is absent. */
void watchers_add(struct feed *feed, struct exchange *exchange);

/* Sends the new changes, and with `beat` a bookmark. */
void watchers_flush(struct feed *feed, bool beat);

/* Sends more of the history to a watcher that is behind, if its connection has room. */
void watcher_catch_up(struct exchange *watcher);

/* Ends the replies whose time is over, or with `all` every one. */
void watchers_expire(struct feed *feed, bool all);
