#pragma once

#include "lib/base/json.h"

/* One object of any kind: a document of its own, or an item of a list. */
struct manifest_document {
	cJSON *json;
	const char *kind;
	const char *api_version; /* may be "" */
	const char *file;
};
