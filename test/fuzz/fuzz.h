/* What the fuzz targets share. */
#pragma once

#include <assert.h>
#include <cjson/cJSON.h>
#include <stdint.h>
#include <string.h>

#include "lib/base/util.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* The input as a C string. The caller frees it. */
char *fuzz_text(const uint8_t *data, size_t size);

/* The path of a file that holds the input until the next call. */
const char *fuzz_file(const uint8_t *data, size_t size);

/* NULL if the input is not JSON. */
cJSON *fuzz_json(const uint8_t *data, size_t size);

/* Aborts if the text has a character that could steer a terminal or split a log line. */
void fuzz_check_printable(const char *text);
