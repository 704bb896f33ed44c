/* The words for DNS types and response codes. Unlike the parser, they need no resolver library. */
#include <stdio.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/flow/record/dns.h"

static const struct {
	uint16_t type;
	const char *name;
} types[] = {
	{ 1, "A" },	 { 2, "NS" },	  { 5, "CNAME" },  { 6, "SOA" },     { 12, "PTR" },
	{ 15, "MX" },	 { 16, "TXT" },	  { 28, "AAAA" },  { 33, "SRV" },    { 35, "NAPTR" },
	{ 39, "DNAME" }, { 43, "DS" },	  { 46, "RRSIG" }, { 48, "DNSKEY" }, { 64, "SVCB" },
	{ 65, "HTTPS" }, { 252, "AXFR" }, { 255, "ANY" },  { 257, "CAA" },
};

static const char *type_name(uint16_t type)
{
	for (size_t i = 0; i < ARRAY_SIZE(types); i++)
		if (types[i].type == type)
			return types[i].name;
	return NULL;
}

bool dns_type_is_known(uint16_t type)
{
	return type_name(type);
}

char *dns_type_format(char out[DNS_TYPE_TEXT_SIZE], uint16_t type)
{
	const char *name = type_name(type);

	if (name)
		memcpy(out, name, strlen(name) + 1);
	else
		snprintf(out, DNS_TYPE_TEXT_SIZE, "TYPE%u", type);
	return out;
}

uint16_t dns_type_parse(const char *text)
{
	int64_t number;

	for (size_t i = 0; i < ARRAY_SIZE(types); i++)
		if (strcmp(types[i].name, text) == 0)
			return types[i].type;
	if (strncmp(text, "TYPE", 4) == 0 && text_parse_int(text + 4, 0, UINT16_MAX, &number) == 0)
		return number;
	return 0;
}

const char *dns_rcode_name(uint8_t rcode)
{
	static const char *const names[] = { "NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN",
					     "NOTIMP",	"REFUSED", NULL };

	return flow_word(names, rcode);
}

const char *dns_rcode_phrase(uint8_t rcode)
{
	static const char *const phrases[] = { "No Error",
					       "Format Error",
					       "Server Failure",
					       "Non-Existent Domain",
					       "Not Implemented",
					       "Query Refused",
					       NULL };

	return flow_word(phrases, rcode);
}
