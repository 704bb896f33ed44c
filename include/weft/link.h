/* What the dataplane, the agent and the plugin assume about the links that Weft makes. */
#pragma once

/* The host end of every pod's veth has this MAC, and so does the tunnel device. */
#define GATEWAY_MAC                                \
	{                                          \
		0xee, 0x77, 0x65, 0x66, 0x74, 0x01 \
	}

/* A pod's default routes. The dataplane answers ARP and neighbour solicitations for them. */
#define GATEWAY_V4 0xa9fe0101 /* 169.254.1.1 */
#define GATEWAY_V4_TEXT "169.254.1.1"
#define GATEWAY_V6_TEXT "fe80::1"

/* Weft's tc filters share one priority, and differ in their handles. */
#define FILTER_PRIORITY 7

enum filter_handle {
	FILTER_USUAL = 0x7765,
	FILTER_AHEAD,	    /* during a handover */
	FILTER_AHEAD_AGAIN, /* during a handover that follows an interrupted one */
};

/* One program serves all of these. A filter's class id tells it which one it runs at. */
enum hook {
	HOOK_FROM_POD = 1,
	HOOK_FROM_UPLINK,
	HOOK_FROM_TUNNEL,
	HOOK_TO_POD, /* this and the hooks below see packets that come from the host's stack */
	HOOK_TO_UPLINK,
	HOOK_TO_TUNNEL,
	HOOK_END,
};

#define TUNNEL_DEVICE "weft0"
#define TUNNEL_VNI 0x7765
#define TUNNEL_OVERHEAD 50

/* Outer source ports. The range ends below 65330, which Azure keeps for the host. */
#define TUNNEL_PORT_MIN 32768
#define TUNNEL_PORT_COUNT 16384
