/* The VXLAN device. The overlay always has it. With `ipam: vnet` it exists only for these users. */
#pragma once

#include <stdbool.h>

struct tunnel;

enum tunnel_user {
	TUNNEL_USER_EGRESS_GATEWAY,
	TUNNEL_USER_ENCRYPTION,
	TUNNEL_USER_COUNT,
};

/*
 * Every user must call this once it knows, and again when the answer changes. An earlier agent's
 * device stays until all of them have said no.
 */
void tunnel_need(struct tunnel *tunnel, enum tunnel_user user, bool needed);
