/* For the commands that kubectl weft runs in a pod, and that do not end by themselves. */
#pragma once

#include <stdbool.h>

/*
 * When the client of an exec goes away, the runtime only closes the command's input. This makes
 * SIGIO end the process then, even in the middle of a write that nobody will read. Returns false if
 * the input has already ended.
 */
bool end_with_input(void);
