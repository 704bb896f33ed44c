/* The CNI plugin's files on a node. The source is the installation that this program is part of. */
#pragma once

#include <stdint.h>

/* Returns 0, or logs the cause and returns a negative errno. */
int plugin_install(const char *target);

/*
 * Installs it unless the files are as the last call left them, which costs only a few stat calls.
 * *stamp starts as 0.
 */
int plugin_keep_installed(const char *target, uint64_t *stamp);
