/* The order in which addresses were freed, kept in a file so that it survives a restart. */
#pragma once

#include "agent/ipam/pool.h"

#define FREED_VERSION 1

/* Older addresses than these many count as never used. */
#define FREED_SAVED_MAX 1024

/* These return 0 or a negative errno. -EBADMSG is a damaged file, or one of another version. */
int freed_load(struct pool *pool, const char *path);
int freed_save(const struct pool *pool, const char *path);
