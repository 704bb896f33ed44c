/* The content of Weft's conflist. Others may edit the file, as Istio does to chain its plugin. */
#pragma once

#include <cjson/cJSON.h>

#define CONFLIST_NAME "05-weft.conflist"

/*
 * A copy of current, which may be NULL or anything, with what Weft needs put right and all else
 * kept. The caller frees it. NULL if memory ran out.
 */
cJSON *conflist_merge(const cJSON *current, const char *socket_path);
