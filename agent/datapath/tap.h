/* The programs of bpf/tap.bpf.c, with maps of their own that end with the agent's attachments. */
#pragma once

#include "lib/base/util.h"
#include "weft/tap.h"

struct tap;

/* `size` bytes follow the event. */
typedef void tap_handler(const struct tap_event *event, size_t size, void *context);

/* Loads the programs. It logs a failure. */
int tap_open(struct tap **out, tap_handler *handle, void *context);
void tap_close(struct tap *tap);
DEFINE_AUTO(struct tap *, tap_close)

/* On a pod's veth. Attaching replaces an earlier agent's programs, which detaching removes too. */
int tap_attach(const struct tap *tap, int ifindex);
int tap_detach(int ifindex);

/* Gives an edge-triggered event when the ring is filling up. Otherwise it must be polled. */
int tap_fd(const struct tap *tap);

/* Hands over events until they add up to this many bytes. Returns whether more may be waiting. */
bool tap_read(struct tap *tap, size_t bytes);

/* Ends the copying of a connection. Its end is still reported. */
void tap_ignore(const struct tap *tap, const struct tap_key *key, uint64_t id);

const struct tap_counters *tap_counters(const struct tap *tap);

/* For tests. */
struct bpf_object *tap_object(const struct tap *tap);
