/*
 * Waits, without blocking the loop, until no packet is still acting on what it read from the tables
 * earlier. Wait like this between removing the last reference to an id and deleting or reusing it.
 */
#pragma once

#include "agent/core/reconciler.h"

struct grace;

/* The reconciler is marked whenever a grace period ends. */
int grace_new(struct grace **out, struct agent *agent, struct reconciler *reconciler);
void grace_free(struct grace *grace);

/* Commits what has been written so far, and returns the number, never 0, of a new grace period. */
uint64_t grace_begin(struct grace *grace);

/* Periods end in the order of their numbers. Period 0 has always passed. */
bool grace_has_passed(const struct grace *grace, uint64_t period);
