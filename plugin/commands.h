/* The CNI operations. Each starts with the configuration read. */
#pragma once

#include "plugin/call.h"

int cni_add(struct call *call);
int cni_check(struct call *call);
int cni_del(struct call *call);
int cni_gc(struct call *call);
