/* Finds and runs Weft's other programs, which are installed in the same folder as weft. */
#pragma once

#include <limits.h>
#include <stddef.h>

#define SELF "/proc/self/exe"

/* The folder of this program. Returns 0, or logs the cause and returns a negative errno. */
int program_folder(char out[PATH_MAX]);

/*
 * Runs a program to its end, and keeps as much of its standard output as fits, as a string.
 * Returns its exit status, 128 plus the signal that killed it, or a logged negative errno.
 */
int program_run(char *const argv[], char *const environment[], char *output, size_t size);
