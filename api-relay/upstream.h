/* Keeps a feed current with the API server, and judges whether it is. */
#pragma once

#include "api-relay/feed.h"

/* Sets the options' sink, and how it is told of failures. */
int feed_open(struct feed *feed, enum kube_kind kind, const struct watch_options *options,
	      struct pacer *pacer);
void feed_close(struct feed *feed);

/* To be called several times a second. Returns why agents should not rely on it, or NULL. */
const char *feed_tick(struct feed *feed);

/* Sends every agent away. */
void feed_dismiss(struct feed *feed, const char *why);
