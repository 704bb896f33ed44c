/* The toPorts and icmps of an item of a Cilium policy. */
#include <ctype.h>
#include <netinet/in.h>
#include <string.h>
#include <strings.h>

#include "lib/base/text.h"
#include "lib/kube/decode/cilium.h"

#define PORT_NAME_MAX 15
#define NO_TYPE (-1)

/* ---- ICMP ---- */

static const struct {
	const char *name;
	int type[FAMILY_COUNT];
} icmp_types[] = {
	{ "EchoReply", { 0, 129 } },
	{ "DestinationUnreachable", { 3, 1 } },
	{ "Redirect", { 5, NO_TYPE } },
	{ "Echo", { 8, NO_TYPE } },
	{ "EchoRequest", { 8, 128 } },
	{ "RouterAdvertisement", { 9, 134 } },
	{ "RouterSelection", { 10, NO_TYPE } },
	{ "TimeExceeded", { 11, 3 } },
	{ "ParameterProblem", { 12, 4 } },
	{ "Timestamp", { 13, NO_TYPE } },
	{ "TimestampReply", { 14, NO_TYPE } },
	{ "Photuris", { 40, NO_TYPE } },
	{ "ExtendedEchoRequest", { 42, 160 } },
	{ "ExtendedEchoReply", { 43, 161 } },
	{ "PacketTooBig", { NO_TYPE, 2 } },
	{ "MulticastListenerQuery", { NO_TYPE, 130 } },
	{ "MulticastListenerReport", { NO_TYPE, 131 } },
	{ "MulticastListenerDone", { NO_TYPE, 132 } },
	{ "RouterSolicitation", { NO_TYPE, 133 } },
	{ "NeighborSolicitation", { NO_TYPE, 135 } },
	{ "NeighborAdvertisement", { NO_TYPE, 136 } },
	{ "RedirectMessage", { NO_TYPE, 137 } },
	{ "RouterRenumbering", { NO_TYPE, 138 } },
	{ "ICMPNodeInformationQuery", { NO_TYPE, 139 } },
	{ "ICMPNodeInformationResponse", { NO_TYPE, 140 } },
	{ "InverseNeighborDiscoverySolicitation", { NO_TYPE, 141 } },
	{ "InverseNeighborDiscoveryAdvertisement", { NO_TYPE, 142 } },
	{ "HomeAgentAddressDiscoveryRequest", { NO_TYPE, 144 } },
	{ "HomeAgentAddressDiscoveryReply", { NO_TYPE, 145 } },
	{ "MobilePrefixSolicitation", { NO_TYPE, 146 } },
	{ "MobilePrefixAdvertisement", { NO_TYPE, 147 } },
	{ "DuplicateAddressRequestCodeSuffix", { NO_TYPE, 157 } },
	{ "DuplicateAddressConfirmationCodeSuffix", { NO_TYPE, 158 } },
};

static int read_icmp_type(struct decoder *d, const cJSON *field, enum family family)
{
	const char *name = json_string(field, "type", NULL);
	int64_t number;

	if (!name)
		return decode_int(d, field, "type", 0, UINT8_MAX);
	if (text_parse_int(name, 0, UINT8_MAX, &number) == 0)
		return (int)number;
	for (size_t i = 0; i < ARRAY_SIZE(icmp_types); i++) {
		if (strcmp(name, icmp_types[i].name) == 0 && icmp_types[i].type[family] != NO_TYPE)
			return icmp_types[i].type[family];
	}
	decode_fail(d, decode_member(d, field, "type"), "\"%.40s\" is not an ICMP type of %s", name,
		    family_name(family));
	return 0;
}

static bool read_icmp_field(struct decoder *d, const cJSON *value, void *item)
{
	enum family family = decode_enum(d, value, "family", WORDS("IPv4", "IPv6"));
	struct kube_rule_port *port = item;

	decode_only(d, value, WORDS("family", "type"));
	port->name = decode_intern(d, "");
	port->protocol = family == FAMILY_V4 ? IPPROTO_ICMP : IPPROTO_ICMPV6;
	port->first = port->last = read_icmp_type(d, value, family);
	return decode_require(d, value, "type");
}

/* ---- Ports ---- */

static bool read_port_name(struct decoder *d, const char *text, struct kube_rule_port *port)
{
	char name[PORT_NAME_MAX + 1] = "";
	bool has_letter = false;

	for (size_t i = 0; text[i]; i++) {
		if (i == PORT_NAME_MAX || !(isalnum((unsigned char)text[i]) || text[i] == '-'))
			return false;
		has_letter |= isalpha((unsigned char)text[i]);
		name[i] = (char)tolower((unsigned char)text[i]);
	}
	port->name = decode_intern(d, name);
	return has_letter;
}

/* Port 0 means every port. A range that ends below its start means that one port. */
static void read_numbers(struct decoder *d, const cJSON *value, struct kube_rule_port *port)
{
	int end = decode_int(d, value, "endPort", 0, UINT16_MAX);
	const char *text = json_string(value, "port", NULL);
	int64_t first = 0;

	port->name = decode_intern(d, "");
	if (!text) {
		first = decode_int(d, value, "port", 0, UINT16_MAX);
	} else if (*text && text_parse_int(text, 0, UINT16_MAX, &first)) {
		if (!read_port_name(d, text, port))
			decode_fail(d, decode_member(d, value, "port"),
				    "\"%.40s\" is neither a port nor a port's name", text);
		return;
	}
	port->first = first;
	port->last = end > first ? end : first ?: UINT16_MAX;
}

static void add_port(struct cilium_reader *r, const cJSON *value, struct kube_rule_port *port,
		     struct decode_list *ports)
{
	const char *protocol = decode_text(r->d, value, "protocol");
	bool is_any = !*protocol || strcasecmp(protocol, "ANY") == 0;

	decode_is_mapping(r->d, value);
	decode_only(r->d, value, WORDS("port", "endPort", "protocol"));
	port->protocol = port->first = port->last = 0;
	if (!is_any && (proto_parse(protocol, &port->protocol) || port->protocol == IPPROTO_ICMP ||
			port->protocol == IPPROTO_ICMPV6))
		decode_fail(r->d, decode_member(r->d, value, "protocol"),
			    "expected TCP, UDP, SCTP or ANY, not \"%.40s\"", protocol);
	read_numbers(r->d, value, port);
	decode_list_push(r->d, ports, port);
}

static bool is_filled(const cJSON *value)
{
	return value && (value->child || *json_string(value, "", ""));
}

/* The name of the first field that only a proxy could enforce, or NULL. */
static const char *proxy_field(const cJSON *entry)
{
	static const char *const fields[] = { "rules.http",	"rules.kafka",	 "rules.l7proto",
					      "rules.l7",	"serverNames",	 "listener",
					      "terminatingTLS", "originatingTLS" };

	for (size_t i = 0; i < ARRAY_SIZE(fields); i++) {
		if (is_filled(json_get(entry, fields[i])))
			return fields[i];
	}
	return NULL;
}

static enum cilium_ports kind_of(struct cilium_reader *r, const cJSON *entry)
{
	const cJSON *rules = decode_mapping(r->d, entry, "rules");

	decode_is_mapping(r->d, entry);
	if (r->deny)
		decode_only(r->d, entry, WORDS("ports"));
	decode_only(r->d, entry,
		    WORDS("ports", "rules", "serverNames", "listener", "terminatingTLS",
			  "originatingTLS"));
	decode_only(r->d, rules, WORDS("dns", "http", "kafka", "l7proto", "l7"));
	if (proxy_field(entry)) {
		cilium_remark(r, true, "%s needs a proxy, so nothing is allowed on its ports",
			      proxy_field(entry));
		return PORTS_OF_PROXY;
	}
	if (!is_filled(decode_array(r->d, rules, "dns")))
		return PORTS_PLAIN;
	if (!r->egress)
		decode_fail(r->d, rules, "DNS rules are only for egress");
	return PORTS_OF_DNS;
}

static void add_entry(struct cilium_reader *r, const cJSON *entry, struct decode_list *ports)
{
	const cJSON *values = decode_array(r->d, entry, "ports"), *value;
	struct kube_rule_port port;

	memset(&port, 0, sizeof(port));
	port.queries = decode_items(r->d, decode_mapping(r->d, entry, "rules"), "dns",
				    sizeof(*port.queries), cilium_read_name, &port.query_count);
	cJSON_ArrayForEach(value, values)
		add_port(r, value, &port, ports);
}

void cilium_read_ports(struct cilium_reader *r, const cJSON *item, enum cilium_ports kind,
		       struct kube_rule *rule)
{
	struct decode_list list = decode_list_start(r->d, sizeof(*rule->ports));
	const cJSON *entries = decode_array(r->d, item, "toPorts"), *entry;

	cJSON_ArrayForEach(entry, entries) {
		if (kind_of(r, entry) == kind)
			add_entry(r, entry, &list);
	}
	entries = kind == PORTS_PLAIN ? decode_array(r->d, item, "icmps") : NULL;
	cJSON_ArrayForEach(entry, entries) {
		decode_is_mapping(r->d, entry);
		decode_only(r->d, entry, WORDS("fields"));
		decode_list_add_each(r->d, &list, decode_array(r->d, entry, "fields"),
				     read_icmp_field);
	}
	rule->ports = decode_list_end(r->d, &list, &rule->port_count);
}
