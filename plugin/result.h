/* The result of ADD, in the shape of the caller's version. */
#pragma once

#include "plugin/veth.h"

/* Starts call->result from prevResult, which it checks, or from nothing. */
int result_start(struct call *call);

/* Appends the pair, its addresses and its routes. */
int result_append(struct call *call, const struct veth *veth, const struct pod_network *network);
