/* The tunnel module: the overlay's VXLAN device, its programs, and the host's routes into it. */
#pragma once

struct tunnel;

/* Call it when routes_wanted() has changed. */
void tunnel_follow_routes(struct tunnel *tunnel);
