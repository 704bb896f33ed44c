/* Shorthand for tests that follow connections, and care less about the bytes of each packet. */
#pragma once

#include <netinet/in.h>

#include "test/bpf/script.h"

/* These check that the packet is sent on. The first returns the size of its frame. */
size_t send_packet(enum entrance from, const char *packet);
void send_formatted(enum entrance from, const char *format, ...) PRINTF(2, 3);

/* The source port with which a packet that is not tunnelled leaves. */
uint16_t leaves_from_port(enum entrance from, const char *format, ...) PRINTF(2, 3);

struct flow_event only_event(enum event_type type);

/* Opens a connection from a:5 to c:6. */
void complete_handshake(void);

/* Checks that the one connection outlasts most of this timeout, but not all of it. */
struct flow_event expires_by(enum conn_timeout timeout);

/* Checks the dataplane's counts against the table itself. */
void assert_counts_are_right(void);
