/*
 * Every map key and value, for both sides. Pinned maps outlive the agent, so these layouts are a
 * stored format: a change needs a new MAPS_VERSION and a row in agent/datapath/migration/formats.c.
 * Padding must be zero.
 */
#pragma once

#include "weft/conntrack.h"
#include "weft/egress_gateway.h"
#include "weft/jumbo.h"
#include "weft/names.h"
#include "weft/node.h"
#include "weft/policy.h"
#include "weft/routes.h"
#include "weft/services.h"
#include "weft/wireguard.h"

/* These need <linux/bpf.h>, and the portable CLI has no use for them. */
#if defined(__linux__) || defined(__bpf__)
#include "weft/bandwidth.h"
#include "weft/eviction.h"
#endif

#define MAPS_VERSION 2
