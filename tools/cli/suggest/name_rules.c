#include "tools/cli/suggest/name_rules.h"

#include <netinet/in.h>
#include <stdio.h>

#include "lib/base/addr.h"
#include "lib/policy/names/pattern.h"

/* The API's limit on the names of one peer. */
#define DOMAIN_NAMES_MAX 25

bool has_name_rules(const struct observations *observations, const struct observed_peer *subject)
{
	for (size_t i = 0; i < observations->links.count; i++) {
		if (observations->links.items[i].from == subject &&
		    observations->links.items[i].domain)
			return true;
	}
	return false;
}

static void print_port(const struct observed_link *link, bool cilium)
{
	const char *protocol = link->proto == IPPROTO_TCP   ? "tcp"
			       : link->proto == IPPROTO_UDP ? "udp"
							    : "sctp";

	if (cilium)
		printf("    - toPorts: [{ports: [{port: \"%u\", protocol: %s}]}]\n      toFQDNs:\n",
		       link->port, proto_text(link->proto));
	else
		printf("    - action: Accept\n"
		       "      protocols: [{%s: {destinationPort: {number: %u}}}]\n      to:\n",
		       protocol, link->port);
}

void print_name_rules(const struct observations *observations, const struct observed_peer *subject,
		      bool cilium)
{
	const struct observed_link *previous = NULL;
	size_t listed = 0;

	puts("  egress:");
	for (size_t i = 0; i < observations->links.count; i++) {
		const struct observed_link *link = &observations->links.items[i];
		char name[NAME_TEXT_MAX + 1];

		if (link->from != subject || !link->domain || !name_normalize(name, link->domain))
			continue;
		if (!previous || previous->port != link->port || previous->proto != link->proto) {
			print_port(link, cilium);
			listed = 0;
		}
		previous = link;
		if (!cilium && listed++ % DOMAIN_NAMES_MAX == 0)
			puts("        - domainNames:");
		printf("        %s\"%s\"\n", cilium ? "- matchName: " : "    - ", name);
	}
}
