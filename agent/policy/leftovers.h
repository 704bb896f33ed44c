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
