/* The meaning of an unquoted YAML scalar. Private to the YAML reader. */
#pragma once

#include <cjson/cJSON.h>

/* Null, a boolean, a number or a string, by YAML 1.1 as Kubernetes applies it. */
cJSON *yaml_resolve_scalar(const char *text);
