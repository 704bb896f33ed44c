/*
 * GET /v1/flows takes the CLI's ranges and filters as its query, and streams one object a line:
 *
 *	{"flow": ...}, {"lost_events": ...}	in order of time
 *	{"time": ...}				while following: nothing older is to come
 *	{"notice": "..."}			for the person who asked
 *	{"end": true}				last, unless the answer was cut short
 */
#pragma once

#include "agent/core/api.h"
#include "agent/flow/collector.h"

#define READERS_MAX 32

/* The context is the struct flows. */
void reader_start(struct api_request *request, void *context);

/* Tells followers that time has passed. */
void readers_wake(struct flows *flows);
