/* A temporary folder that is the working directory of one test. */
#pragma once

int scratch_enter(void **state);
int scratch_leave(void **state);

/* Writes in place, as most programs do. */
void scratch_write(const char *path, const char *text);
