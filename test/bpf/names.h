/* DNS messages and rules by name, for the packet tests. Pod a is the client. */
#pragma once

#include "agent/datapath/names.h"
#include "test/bpf/script.h"

#define NAMES_SET 5
#define DNS_ID 0x1234

struct message {
	size_t size;
	uint8_t bytes[2400];
};

struct message query_for(const char *name);

/* An answer with no records yet. */
struct message answer_for(const char *name);

/* Appends a record whose owner is the question. */
void message_add(struct message *message, uint16_t type, uint32_t ttl, const void *data,
		 size_t size);
void message_add_address(struct message *message, const struct ip_addr *addr, uint32_t ttl);
void message_add_alias(struct message *message, const char *target, uint32_t ttl);

/* Appends a message with TCP's length prefix. */
void stream_add(struct message *stream, const struct message *message);

/* Sends the bytes as a packet's payload, and returns the drop reason. *out may be NULL. */
enum drop send_bytes(enum entrance from, const void *bytes, size_t size, struct frame *out,
		     const char *format, ...) PRINTF(5, 6);

/*
 * Isolates a, but for port 53, and trusts svc:53, which leads to c. Each of the words is a rule
 * for TCP port 443, in Cilium's syntax. A rule that starts with "!" is cluster-wide.
 */
void names_allow(const char *patterns);

/* Lets a ask c only for these names, in a namespace's policy. Call it after names_allow(). */
void names_filter(const char *patterns);

/* The ordinary exchange over UDP. */
void look_up_with(const char *name, const struct message *answer);
void look_up(const char *name, const char *host);

/* Whether a new connection to port 443 passes. */
bool reaches(const char *host);

uint64_t names_counted(enum name_count what);

/* Makes every record this much older. */
void names_age(uint32_t ticks);
