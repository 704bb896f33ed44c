/*
 * Release 0.1.0 ignored Cilium's policies, so a cluster may have some that nobody has looked at for
 * long. Upgrading a node must not start to enforce them unasked. The chart decides this for the
 * whole cluster; this is for a node that is upgraded in some other way.
 */
#pragma once

#include "agent/core/agent.h"

/* Whether Cilium's policies start as dry runs. */
bool leftovers_need_audit(const struct agent *agent);

/* For a synced store. Returns true, and forgets the upgrade, once there is nothing to protect. */
bool leftovers_end_audit(const struct agent *agent);

/*
 * Whether the node was upgraded from a release that ignored Cilium's kinds. An empty file named
 * weft-`marker` in cni.confDir tells later agents so, until it is released.
 */
bool leftovers_hold(const struct agent *agent, const char *marker);
void leftovers_release(const struct agent *agent, const char *marker);
