// SPDX-License-Identifier: (GPL-2.0-only OR BSD-2-Clause)
/* The dataplane is one object, so that its hooks share their maps and stages. */

#include "hook_socket.h"
#include "hook_sweep.h"
#include "hook_xdp.h"
#include "tc_programs.h"

char weft_licence[] SEC("license") = "Dual BSD/GPL";
