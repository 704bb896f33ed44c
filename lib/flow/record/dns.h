/* Parses the DNS messages that pods send and receive. A pod controls every byte of the input. */
#pragma once

#include <arpa/nameser.h>

#include "lib/flow/record/flow.h"

#define DNS_ANSWERS_MAX 32
#define DNS_TYPE_TEXT_SIZE 12

struct dns_message {
	bool response;
	uint8_t rcode;
	uint16_t type;
	uint32_t ttl; /* the lowest among the answers */
	struct ip_addr addrs[DNS_ANSWERS_MAX];
	size_t addr_count;
	struct flow_name *text; /* a NAME_DNS, whose reference the caller takes */
};

/*
 * Returns 0, -ENOMEM, or -EINVAL without a readable question. It reads up to DNS_ANSWERS_MAX
 * answers, and stops at one that is cut short. Names end with a dot, and unusual bytes are escaped
 * as in a zone file.
 */
int dns_parse(struct dns_message *out, const uint8_t *data, size_t size);

/* "AAAA", or "TYPE999". Returns out. */
char *dns_type_format(char out[DNS_TYPE_TEXT_SIZE], uint16_t type);
#define dns_type_text(type) dns_type_format((char[DNS_TYPE_TEXT_SIZE]){ 0 }, type)

/* 0 for a name that is not known. */
uint16_t dns_type_parse(const char *text);
bool dns_type_is_known(uint16_t type);

/* "NXDOMAIN" */
const char *dns_rcode_name(uint8_t rcode);

/* "Non-Existent Domain", as in Hubble's metrics. */
const char *dns_rcode_phrase(uint8_t rcode);
