// SPDX-License-Identifier: (GPL-2.0-only OR BSD-2-Clause)
/* The dataplane is one object, so that its hooks share their maps and stages. */

#include "bpf/hooks/socket.h"
#include "bpf/hooks/sweep.h"
#include "bpf/hooks/tc.h"
#include "bpf/hooks/xdp.h"

char weft_licence[] SEC("license") = "Dual BSD/GPL";
