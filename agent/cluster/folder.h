/*
 * A folder of manifests, followed as it changes. A file counts whole or not at all: while it is
 * bad, its last good content stays in force, across restarts too.
 */
#pragma once

#include "lib/kube/store/store.h"

struct event_base;
struct folder;

/* Good files are copied under `state_dir`. The first reading is made from the loop. Logs. */
int folder_open(struct folder **out, struct event_base *base, struct store *store, const char *path,
		const char *state_dir);

/* From now on the copies are only read, because they are another process's. */
void folder_leave_copies(struct folder *folder);
void folder_close(struct folder *folder);
DEFINE_AUTO(struct folder *, folder_close)

/* Scans the whole folder now, however long that takes. */
void folder_refresh(struct folder *folder);

size_t folder_file_count(const struct folder *folder);

/* Reports each present fault as "FILE:LINE: cause", and returns the count. `report` may be NULL. */
size_t folder_each_fault(const struct folder *folder,
			 void (*report)(void *context, const char *message), void *context);
