/* The meaning of an unquoted scalar, by YAML 1.1 as Kubernetes applies it. */
#pragma once

#include <cjson/cJSON.h>

/* Turns a string into the null, boolean or number that it spells. Dates and times stay strings. */
void yaml_resolve_scalar(cJSON *string);
