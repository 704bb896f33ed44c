/* The tc programs: one for each direction of each kind of link. */
#pragma once

#include "hook_pod.h"
#include "hook_tunnel.h"
#include "hook_uplink.h"

#define TC_PROGRAM(hook)                       \
	SEC("tc")                              \
	int weft_##hook(struct __sk_buff *skb) \
	{                                      \
		return hook(skb);              \
	}

TC_PROGRAM(from_pod)
TC_PROGRAM(to_pod)
TC_PROGRAM(from_tunnel)
TC_PROGRAM(to_tunnel)
TC_PROGRAM(from_uplink)
TC_PROGRAM(to_uplink)
