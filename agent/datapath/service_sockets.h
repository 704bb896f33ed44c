/*
 * A connected UDP socket of the host has its backend fixed at connect(). When that backend leaves,
 * the socket is aborted: its owner gets an error, and connects again.
 */
#pragma once

#include "agent/datapath/service_tables.h"

/*
 * Adds to *aborted, and returns 0 or the first error, which is -EOPNOTSUPP on a kernel without
 * CONFIG_INET_DIAG_DESTROY.
 */
int service_sockets_abort_stale(struct datapath *datapath, const struct service_tables *tables,
				uint64_t *aborted);
